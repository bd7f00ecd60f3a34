"""What the post-processor of a `tokenizer.json` puts around texts."""

import json
from typing import NamedTuple

import tokenizers

from t5x_lite.data.tokenizers.pipeline import Json


class Template(NamedTuple):
    opening: tuple[int, ...]
    closing: tuple[int, ...]
    pair: tuple[int | None, ...]  # None stands for each text
    has_types: bool

    @classmethod
    def of(cls, post_processor: Json | None) -> "Template":
        """Found by running it on a stand-in text, so every kind of post-processor is understood."""
        model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
        probe = tokenizers.Tokenizer.from_str(json.dumps({"model": model, "post_processor": post_processor}))
        single, pair = _slots(probe.encode("a")), probe.encode("a", "a")
        place = single.index(None)
        return cls(_ids(single[:place]), _ids(single[place:]), _slots(pair), any(pair.type_ids))

    @property
    def adds_tokens(self) -> bool:
        return bool(self.opening or self.closing)

    @property
    def between(self) -> tuple[int, ...]:
        """What opens the second text of a pair."""
        rest = self.pair[len(self.opening) + 1 + len(self.closing) :]
        return _ids(rest[: rest.index(None)]) if None in rest else ()

    @property
    def closes_both_alike(self) -> bool:
        """Whether a pair is a single text, `between`, and a second text that ends as the first does."""
        return self.pair == (*self.opening, None, *self.closing, *self.between, None, *self.closing)


def post_processor_for(
    opening: list[str], between: list[str], closing: list[str], ids: dict[str, int], *, has_types: bool
) -> Json:
    def text(name: str, before: list[str], type_id: int) -> list[Json]:
        return [
            *({"SpecialToken": {"id": token, "type_id": type_id}} for token in before),
            {"Sequence": {"id": name, "type_id": type_id}},
            *({"SpecialToken": {"id": token, "type_id": type_id}} for token in closing),
        ]

    names = opening + between + closing
    return {
        "type": "TemplateProcessing",
        "single": text("A", opening, 0),
        "pair": text("A", opening, 0) + text("B", between, int(has_types)),
        "special_tokens": {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in names},
    }


def _slots(encoding: tokenizers.Encoding) -> tuple[int | None, ...]:
    marked = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
    return tuple(i if is_special else None for i, is_special in marked)


def _ids(slots: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(i for i in slots if i is not None)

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


def _slots(encoding: tokenizers.Encoding) -> tuple[int | None, ...]:
    marked = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
    return tuple(i if is_special else None for i, is_special in marked)


def _ids(slots: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(i for i in slots if i is not None)

"""How a prompt or a text becomes the ids that a model reads."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.data.tokenizers.frames import Framed, frame_for
from t5x_lite.data.vocabulary import Vocabulary
from t5x_lite.models.settings import ModelSettings


@dataclass(frozen=True)
class Framing:
    """What training put around a source: `opening + encode(before + prompt + after) + closing`."""

    before: str = ""
    after: str = ""
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    bidirectional: bool = False  # in a decoder, the source's tokens all see each other
    for_blanks: "Framing | None" = None  # serves instead for a prompt that holds a sentinel

    @property
    def has_prefix(self) -> bool:
        """Whether a decoder reads any kind of prompt in both directions."""
        return self.bidirectional or bool(self.for_blanks and self.for_blanks.bidirectional)

    def suited_to(self, prompt: str) -> "Framing":
        return self.for_blanks if self.for_blanks and "<extra_id_" in prompt else self

    def ids(self, prompt: str, tokenizer: Tokenizer) -> list[int]:
        ids = encode_with_specials(self.before + prompt + self.after, tokenizer)
        # The prompt may spell its own opening, such as another of UL2's modes.
        is_opened = bool(ids) and ids[0] in (*self.opening, *tokenizer.vocabulary.modes.values())
        return [*(() if is_opened else self.opening), *ids, *self.closing]


def framed_texts(
    inputs: Iterable[Sequence[str]], tokenizer: Tokenizer, model: ModelSettings, length: int
) -> list[Framed]:
    """A row for each text or pair, cut to fit."""
    frame, end = frame_for(tokenizer, model), np.array([tokenizer.vocabulary.eos], np.int32)
    rows = (frame.fit(tokenizer.encode_batch(texts), length) for texts in inputs)
    # GPT-2 frames nothing, so an empty text would leave no token to read a result from.
    return [row if len(row.ids) else row._replace(ids=end, types=np.zeros_like(end)) for row in rows]


def rows_to_label(
    inputs: Iterable[Sequence[str]], tokenizer: Tokenizer, model: ModelSettings, length: int
) -> list[Framed]:
    """As in Transformers, a decoder is read at its last token that is not padding, which </s> may double as."""

    def unpadded(row: Framed) -> Framed:
        stop = np.flatnonzero(row.ids != tokenizer.vocabulary.pad).max(initial=0) + 1
        return row._replace(ids=row.ids[:stop], types=row.types[:stop])

    rows = framed_texts(inputs, tokenizer, model, length)
    return list(map(unpadded, rows)) if model.layout == "decoder" else rows


def encode_with_specials(text: str, tokenizer: Tokenizer) -> list[int]:
    """Like `tokenizer.encode`, but a special token's name, such as <mask> or <extra_id_0>, stands for it."""
    vocabulary = tokenizer.vocabulary
    specials = {name.removeprefix("▁"): token for name, token in tokenizer.pipeline.special_ids().items()}
    names = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
    pieces = re.split(f"({names})", text)
    if len(pieces) == 1:
        return tokenizer.encode(text)
    opens_with_a_space = tokenizer.encode("a a") == 2 * tokenizer.encode("a")
    texts, tokens = pieces[::2], [specials[name] for name in pieces[1::2]]
    ids: list[int] = []
    for index, (piece, following) in enumerate(zip(texts, [*tokens, None], strict=True)):
        if following is not None and following in (vocabulary.mask, *vocabulary.sentinels):
            piece = piece.rstrip(" ")  # a word's space is part of it, and is blanked with it
        if index and opens_with_a_space:
            piece = piece.removeprefix(" ")
        ids += tokenizer.encode(piece) if piece else []
        ids += [] if following is None else [following]
    return ids


def document_opening(vocabulary: Vocabulary) -> int:
    """Without a token of its own for that, the end of one document opens the next."""
    return vocabulary.eos if vocabulary.bos is None else vocabulary.bos

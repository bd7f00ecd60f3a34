"""The special tokens around a text or a pair, as each family's tokenizer in Transformers sets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.data.tokenizers.templates import Template
from t5x_lite.errors import InputError

Wrap = Literal["none", "eos", "bos", "bos_eos", "published"]


class Framed(NamedTuple):
    """One sequence for a model, unpadded."""

    ids: np.ndarray
    types: np.ndarray
    starts: tuple[int, ...]  # where each text begins
    cut: int  # tokens that did not fit


@dataclass(frozen=True)
class Frame:
    wrap: Wrap
    opening: tuple[int, ...]
    between: tuple[int, ...]  # opens the second text
    closing: tuple[int, ...]  # ends each text
    has_types: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, wrap: Wrap, *, token_types: bool) -> "Frame":
        if wrap == "published":
            own = Template.of(tokenizer.pipeline.post_processor)
            return cls(wrap, own.opening, own.between, own.closing, token_types and own.has_types)
        roles, ids = tokenizer.pipeline.role_tokens(), tokenizer.pipeline.special_ids()
        if wrap.startswith("bos") and "bos" not in roles:
            raise InputError("The tokenizer has no token that opens a text. Add <s> to tokenizer.add_tokens.")
        opening = (ids[roles["bos"]],) if wrap.startswith("bos") else ()
        closing = (ids[roles["eos"]],) if wrap.endswith("eos") else ()
        # RoBERTa, XLM-R and BART, whose <s> is id 0, were trained with two end tokens between a pair.
        # A model with segment types has one, as in mlm_nsp and mlm_sop.
        doubles_separator = bool(closing) and opening == (0,) and roles["bos"] == "<s>"
        between = closing if doubles_separator and not token_types else () if closing else opening
        return cls(wrap, opening, between, closing, token_types)

    def overhead(self, texts: int) -> int:
        return len(self.opening) + (texts - 1) * len(self.between) + texts * len(self.closing)

    def room(self, texts: int, length: int) -> int:
        """How many of `length` tokens are left for the texts."""
        room = length - self.overhead(texts)
        if room < texts:
            raise InputError(f"A length of {length} leaves no room for text. Raise data.length.")
        return room

    def fit(self, texts: Sequence[np.ndarray], length: int) -> Framed:
        """Frames one text or two, cutting the end off the longer until they fit."""
        sizes = [len(text) for text in texts]
        kept = _longest_first(sizes, self.room(len(texts), length))
        ids: list[int] = []
        types: list[int] = []
        starts = []
        for index, (text, size) in enumerate(zip(texts, kept, strict=True)):
            ids += self.between if index else self.opening
            starts.append(len(ids))
            ids += [*np.asarray(text[:size]).tolist(), *self.closing]
            types += [index * self.has_types] * (len(ids) - len(types))
        return Framed(
            np.array(ids, np.int32), np.array(types, np.int32), tuple(starts), sum(sizes) - sum(kept)
        )


class _Model(Protocol):
    @property
    def layout(self) -> str: ...
    @property
    def decoder_start(self) -> str: ...
    @property
    def token_types(self) -> int: ...


def frame_for(tokenizer: Tokenizer, model: _Model) -> Frame:
    """The frame that the model was published with, or else that of its family."""
    is_published = tokenizer.pipeline.framed_layout == model.layout
    wrap: Wrap = "published" if is_published else customary_wrap(tokenizer, model)
    return Frame.of(tokenizer, wrap, token_types=model.token_types > 1)


def customary_wrap(tokenizer: Tokenizer, model: _Model) -> Wrap:
    """That of a model's family, told from its settings."""
    bos, eos = tokenizer.vocabulary.bos, tokenizer.vocabulary.eos
    if model.layout == "decoder":  # where one token both ends and opens, as in GPT-2, the custom is none
        return "none" if bos in (None, eos) else "bos"
    opens = model.layout == "encoder" or model.decoder_start == "eos"  # BART does, and T5 does not
    return "bos_eos" if opens and bos is not None else "eos"


def _longest_first(sizes: list[int], room: int) -> list[int]:
    """The shorter text keeps up to half the room, and the other takes the rest."""
    if len(sizes) == 1:
        return [min(sizes[0], room)]
    shorter = min(*sizes, room // 2)
    longer = min(max(sizes), room - shorter)
    return [longer, shorter] if sizes[0] > sizes[1] else [shorter, longer]

"""Tokens with their places in the text, and the words that they make up."""

import re
import string
import unicodedata
from typing import NamedTuple

import numpy as np
import tokenizers

from t5x_lite.data.tokenizers.surfaces import UNSPACED_SCRIPT

_SURROGATE = re.compile("[\ud800-\udfff]")


class Located(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # [tokens, 2]: characters, without the spaces around them
    words: np.ndarray  # each token's word from 0, and -1 for a token of spaces alone


def locate(backend: tokenizers.Tokenizer, text: str) -> Located:
    # One character for each, so that no offset moves.
    encoding = backend.encode(_SURROGATE.sub("\ufffd", text), add_special_tokens=False)
    offsets, words = [], []
    word, last_stop, last_split = -1, 0, None
    for (start, stop), split in zip(encoding.offsets, encoding.word_ids, strict=True):
        surface = text[start:stop].lstrip()
        start = stop - len(surface)
        stop = start + len(surface.rstrip())
        offsets.append((start, stop))
        if surface:
            # The bytes of one character share its offsets, and so never start a word.
            word += word < 0 or (start >= last_stop and (split != last_split or _is_word_edge(text, start)))
            last_stop, last_split = stop, split
        words.append(word if surface else -1)
    return Located(
        np.array(encoding.ids, np.int32),
        np.array(offsets, np.int32).reshape(-1, 2),
        np.array(words, np.int32),
    )


def _is_word_edge(text: str, place: int) -> bool:
    """SentencePiece splits at spaces or not at all, which would make "Paris," one word."""
    return any(
        character.isspace()
        or character in string.punctuation
        or unicodedata.category(character).startswith("P")
        for character in text[place - 1 : place + 1]
    ) or bool(UNSPACED_SCRIPT.match(text[place]) and text[place].isalpha())

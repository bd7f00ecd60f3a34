"""Gives a pipeline new tokens, leaving every existing id as it is."""

from collections.abc import Iterable

from t5x_lite.data.tokenizers.encoder import Encoder, build_backend
from t5x_lite.data.tokenizers.pipeline import SPACE_MARK, Pipeline, added_token
from t5x_lite.data.tokenizers.specials import is_special_name, sentinel_name, sentinel_number
from t5x_lite.data.tokenizers.surfaces import UNSPACED_SCRIPT
from t5x_lite.errors import InputError


def add_sentinels(pipeline: Pipeline, count: int) -> None:
    """As in T5, the numbers count down as the ids rise."""
    present = pipeline.sentinel_ids()
    pipeline.add_specials([sentinel_name(n) for n in reversed(range(count)) if n not in present])


def add_tokens(pipeline: Pipeline, tokens: Iterable[str]) -> None:
    """Adds the special tokens, then the words. A word that is one token already is left alone."""
    tokens = list(tokens)
    present = pipeline.sentinel_ids()
    pipeline.add_specials([t for t in tokens if is_special_name(t) and sentinel_number(t) not in present])
    if words := [token for token in tokens if not is_special_name(token)]:
        add = _add_unigram_pieces if pipeline.model["type"] == "Unigram" else _add_matched_words
        add(pipeline, words)


def _add_unigram_pieces(pipeline: Pipeline, words: list[str]) -> None:
    backend, ids, vocab = build_backend(pipeline), pipeline.ids(), pipeline.model["vocab"]
    scores = [score for _, score in vocab if score < 0] or [0.0]
    new: dict[str, None] = {}
    for word in words:
        plain = backend.normalizer.normalize_str(word) if backend.normalizer else word
        plain = plain.strip().removeprefix(SPACE_MARK)
        if plain.split() != [plain]:
            raise _not_one_word(word, plain)
        piece = plain if UNSPACED_SCRIPT.match(plain) else SPACE_MARK + plain
        if piece not in ids:
            new[piece] = None
    if new:
        # A piece's id is its place in the list, so the tokens that were added beyond it join it first.
        vocab += [[piece, min(scores)] for piece in pipeline.pieces()[len(vocab) :]]
        vocab += [[piece, max(scores)] for piece in new]  # beats any spelling in several pieces


def _add_matched_words(pipeline: Pipeline, words: list[str]) -> None:
    """BPE and WordPiece cannot build an arbitrary word, so it is matched in the text before they run."""
    normalizer, encoder, ids = build_backend(pipeline).normalizer, Encoder(pipeline), pipeline.ids()
    specials = set(pipeline.special_ids().values())
    drops_spaces = pipeline.has_step("BertPreTokenizer") or pipeline.has_step("WhitespaceSplit")
    next_id, seen = max(ids.values()) + 1, set()
    for word in words:
        plain = normalizer.normalize_str(word) if normalizer else word
        if not plain.strip():
            raise _not_one_word(word, plain)
        spaced = not UNSPACED_SCRIPT.match(word)
        # Where spaces are kept, the word takes the one before it, as the tokenizer's own words do.
        content = f" {word}" if spaced and not drops_spaces and not pipeline.has_step("Prepend") else word
        spelling = encoder.encode(content)
        if plain in seen or content in ids or (len(spelling) == 1 and spelling[0] not in specials):
            continue
        seen.add(plain)
        pipeline.added.append(
            added_token(next_id, content, normalized=True, single_word=spaced and drops_spaces)
        )
        next_id += 1


def _not_one_word(word: str, plain: str) -> InputError:
    return InputError(
        f"tokenizer.add_tokens holds {word!r}, which this tokenizer reads as {plain!r}. Remove it."
    )

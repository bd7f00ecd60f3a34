"""Writes a tokenizer for Transformers' `AutoTokenizer`."""

from pathlib import Path

from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.data.tokenizers.frames import Frame, Wrap
from t5x_lite.data.tokenizers.pipeline import Json
from t5x_lite.data.tokenizers.saving import write_files
from t5x_lite.data.tokenizers.templates import post_processor_for


def export_tokenizer(
    tokenizer: Tokenizer, folder: str | Path, *, wrap: Wrap, max_length: int | None, token_types: bool
) -> None:
    """`wrap` is what `add_special_tokens` adds; `token_types` is whether the model takes segment ids."""
    frame, roles = Frame.of(tokenizer, wrap, token_types=token_types), tokenizer.pipeline.role_tokens()
    options: Json = {
        "model_input_names": ["input_ids", *(["token_type_ids"] if token_types else []), "attention_mask"]
    }
    if frame.opening and frame.closing and "bos" in roles:
        options |= {"cls_token": roles["bos"], "sep_token": roles["eos"]}
    if max_length is not None:
        options["model_max_length"] = max_length
    write_files(tokenizer.pipeline, Path(folder), post_processor=_template(tokenizer, frame), options=options)


def _template(tokenizer: Tokenizer, frame: Frame) -> Json:
    if frame.wrap == "published" and tokenizer.pipeline.post_processor:
        return tokenizer.pipeline.post_processor
    parts = frame.opening, frame.between, frame.closing
    opening, between, closing = ([tokenizer.piece(i) for i in part] for part in parts)
    ids = {tokenizer.piece(i): i for part in parts for i in part}
    return post_processor_for(opening, between, closing, ids, has_types=frame.has_types)

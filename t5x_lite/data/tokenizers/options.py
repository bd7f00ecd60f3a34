"""The options in tokenizer_config.json that Transformers applies over the tokenizer's own file."""

import logging

from t5x_lite.data.tokenizers import recipes
from t5x_lite.data.tokenizers.pipeline import Json, Pipeline

logger = logging.getLogger(__name__)

_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_BYTE_LEVEL_FAMILIES = ("gpt2", "gptj", "gptneox", "codegen", "roberta", "bart", "longformer", "deberta")
_SPACE_MARK_FAMILIES = ("t5", "mt5", "albert", "xlmroberta", "bigbird", "llama")


def apply_options(pipeline: Pipeline, family: str, config: Json) -> None:
    if pipeline.model["type"] == "WordPiece":
        given = {ours: config[theirs] for theirs, ours in _BERT_OPTIONS.items() if theirs in config}
        pipeline.normalizer = _updated(pipeline.normalizer, "BertNormalizer", given)
    if family == "debertav2":
        punctuation = {"type": "Punctuation", "behavior": "Isolated"}
        pipeline.normalizer = _switched(pipeline.normalizer, recipes.LOWERCASE, config.get("do_lower_case"))
        pipeline.pre_tokenizer = _switched(pipeline.pre_tokenizer, punctuation, config.get("split_by_punct"))
    prefix_space = config.get("add_prefix_space")
    if family in _BYTE_LEVEL_FAMILIES and prefix_space is not None:
        pipeline.pre_tokenizer = _updated(
            pipeline.pre_tokenizer, "ByteLevel", {"add_prefix_space": bool(prefix_space)}
        )
    if family in _SPACE_MARK_FAMILIES and prefix_space is False and _opens_with_a_mark(pipeline):
        logger.warning(
            "add_prefix_space=false in tokenizer_config.json is not applied: a text's first word gets a space "
            "before it, so its ids may differ from Transformers'."
        )


def _updated(steps: list[Json], kind: str, options: Json) -> list[Json]:
    return [step | options if step["type"] == kind else step for step in steps]


def _switched(steps: list[Json], step: Json, is_on: bool | None) -> list[Json]:
    """With `step` first, or without it. None leaves it to the file."""
    others = [each for each in steps if each["type"] != step["type"]]
    if is_on is None or (is_on and others != steps):
        return steps
    return [step, *others] if is_on else others


def _opens_with_a_mark(pipeline: Pipeline) -> bool:
    return pipeline.has_step("Prepend") or any(
        step["type"] == "Metaspace"
        and step.get("prepend_scheme") != "never"
        and step.get("add_prefix_space", True)
        for step in pipeline.pre_tokenizer
    )

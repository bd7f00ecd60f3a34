"""Tells when a published model is framed by its tokenizer's template, and not by its layout's custom."""

import logging

from t5x_lite.data.tokenizers.families import family_of
from t5x_lite.data.tokenizers.pipeline import Json, Pipeline
from t5x_lite.data.tokenizers.saving import LAYOUT_KEY
from t5x_lite.data.tokenizers.templates import Template, post_processor_for

logger = logging.getLogger(__name__)

_DECODERS = ("openaigpt", "gpt2", "gptj", "llama")
_ROBERTAS = ("roberta", "xlm-roberta", "longformer")


def keep_own_frame(pipeline: Pipeline, config: Json, model: Json, *, has_template: bool) -> None:
    """`model` is the config.json beside the tokenizer. Only a tokenizer.json can hold a template."""
    pipeline.framed_layout = config.get(LAYOUT_KEY)
    if model.get("model_type") in _ROBERTAS and model.get("type_vocab_size", 2) > 1:
        _keep_two_separators(pipeline, has_template=has_template)
    if (family_of({"model_type": model.get("model_type")}) or family_of(config)) not in _DECODERS:
        return
    pipeline.framed_layout = "decoder"
    if not has_template:
        roles = pipeline.role_tokens()
        adds = {
            "bos": config.get("add_bos_token", "llama" in family_of(config)),
            "eos": config.get("add_eos_token"),
        }
        opening, closing = ([roles[role]] if adds[role] and role in roles else [] for role in adds)
        pipeline.post_processor = post_processor_for(
            opening, opening, closing, pipeline.ids(), has_types=False
        )
    if not Template.of(pipeline.post_processor).closes_both_alike:
        logger.warning(
            "The tokenizer frames a pair of texts in a way that is not followed here, so results on pairs "
            "will differ from Transformers'. Single texts are framed as it says."
        )


def _keep_two_separators(pipeline: Pipeline, *, has_template: bool) -> None:
    """RoBERTa's config has two segment types by default, though its tokenizer uses only the first."""
    roles = pipeline.role_tokens()
    if not has_template and roles.get("bos") == "<s>":
        end = [roles["eos"]]
        pipeline.post_processor = post_processor_for(["<s>"], end, end, pipeline.ids(), has_types=False)
    if Template.of(pipeline.post_processor).between:
        pipeline.framed_layout = "encoder"

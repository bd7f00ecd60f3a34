"""What a Hugging Face model's files say about generating with it."""

import logging
from typing import Any

from t5x_lite.data.downloads import fetch
from t5x_lite.data.tokenizers.loading import load_tokenizer
from t5x_lite.data.tokenizers.templates import Template
from t5x_lite.data.vocabulary import Vocabulary
from t5x_lite.errors import InputError
from t5x_lite.hub.pretrained import Pretrained
from t5x_lite.hub.prompt_form import stored_forms
from t5x_lite.hub.run_model import RunModel
from t5x_lite.hub.tensor_files import read_json

logger = logging.getLogger(__name__)

# Their beams, sampling and greatest length are left out: those are the user's to choose.
_OUR_NAMES = {
    "min_new_tokens": "min_new_tokens",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "repetition_penalty": "repetition_penalty",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "forced_bos_token_id": "first_token",
    "forced_eos_token_id": "last_token",
}
_NOT_APPLIED = (
    "min_length",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "sequence_bias",
    "encoder_no_repeat_ngram_size",
    "exponential_decay_length_penalty",
)


def habits(model: Pretrained, vocabulary: Vocabulary) -> dict[str, Any]:
    """The search's `options`, the tokenizer's `opening` and the prompts' `forms`. Empty for a run of ours."""
    layout = model.config["model"]["layout"]
    if not model.is_imported or layout == "encoder":
        return {}
    if forms := stored_forms(model):
        logger.warning(f"For {model.reference}, write each prompt as in training: {' or '.join(forms)}.")
    if isinstance(model, RunModel):
        return model.habits
    found = {"options": _options(model.reference, has_encoder=layout != "decoder"), "forms": forms}
    return (
        found if (ids := _opening(model.reference, layout, vocabulary)) is None else found | {"opening": ids}
    )


def _options(reference: str, *, has_encoder: bool) -> dict[str, Any]:
    """Fields of `Search`, from generation_config.json or, in older models, config.json."""
    file = fetch(reference, "generation_config.json") or fetch(reference, "config.json")
    config = read_json(file) if file else {}
    options = {ours: config[theirs] for theirs, ours in _OUR_NAMES.items() if config.get(theirs) is not None}
    if not has_encoder:
        options.pop("first_token", None)  # it applies only to a row of one token, and a prompt has more
    elif isinstance(shortest := config.pop("min_length", None), int) and shortest > 1:
        options.setdefault("min_new_tokens", shortest - 1)  # theirs counts the start token
    if (ends := config.get("eos_token_id")) is not None:
        options["ends"] = ends if isinstance(ends, list) else [ends]
    if ignored := [name for name in _NOT_APPLIED if config.get(name)]:
        logger.warning(f"These generation options of {reference} are not applied: {', '.join(ignored)}.")
    return options


def _opening(reference: str, layout: str, vocabulary: Vocabulary) -> tuple[int, ...] | None:
    """What its tokenizer puts before a text: LLaMA's <s>, but nothing for GPT-2. None leaves it to the objective."""
    try:
        template = Template.of(load_tokenizer(reference).pipeline.post_processor)
    except InputError:  # weights that were saved without a tokenizer
        if layout != "decoder":
            return None
        return () if vocabulary.bos is None or vocabulary.bos == vocabulary.eos else (vocabulary.bos,)
    return template.opening if layout == "decoder" or template.adds_tokens else None

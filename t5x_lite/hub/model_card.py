"""The README.md of an export. It names no local path, since it is written to be published."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from t5x_lite import __version__
from t5x_lite.hub.matching import Match
from t5x_lite.hub.pretrained import Pretrained
from t5x_lite.hub.run_model import RunModel
from t5x_lite.storage.paths import as_path, is_url

_TASKS = {  # by the end of the class's name: the Auto class that loads it, and the hub's name for its task
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "text-classification"),
    "ForTokenClassification": ("AutoModelForTokenClassification", "token-classification"),
    "ForQuestionAnswering": ("AutoModelForQuestionAnswering", "question-answering"),
    "ForMaskedLM": ("AutoModelForMaskedLM", "fill-mask"),
    "ElectraForPreTraining": ("AutoModelForPreTraining", None),
    "ForPreTraining": ("AutoModelForMaskedLM", "fill-mask"),
    "ForConditionalGeneration": ("AutoModelForSeq2SeqLM", None),
    "ForCausalLM": ("AutoModelForCausalLM", "text-generation"),
    "LMHeadModel": ("AutoModelForCausalLM", "text-generation"),
    "Model": ("AutoModel", "feature-extraction"),
}


def model_card(model: Pretrained, found: Match, *, name: str, prompts: Sequence[str] = ()) -> str:
    auto_class, task = next(entry for ending, entry in _TASKS.items() if found.class_name.endswith(ending))
    lines = [
        "---",
        "library_name: transformers",
        *([f"pipeline_tag: {task}"] if task else []),
        "tags: [t5x-lite]",
        "---",
        "",
        f"# {_as_text(name)}",
        "",
        f"Exported by t5x-lite {__version__} as `{found.class_name}`.",
        "",
        *(f"- **{label}:** {_as_text(fact)}" for label, fact in _facts(model, found).items()),
        "",
        *([found.caveat, ""] if found.caveat else []),
        *(_prompt_lines(prompts) if prompts else []),
        "```python",
        f"from transformers import {auto_class}, AutoTokenizer",
        "",
        'name = "..."  # this folder, or its name on the hub',
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        f"model = {auto_class}.from_pretrained(name)",
        "```",
    ]
    return "\n".join(lines) + "\n"


def _prompt_lines(prompts: Sequence[str]) -> list[str]:
    """Indented, since a template's own backticks could close a fence."""
    opening = "Write each prompt exactly as in training, with your text in the place of the braces:"
    return [opening, "", *(f"    {prompt}" for prompt in prompts), ""]


def _facts(model: Pretrained, found: Match) -> dict[str, str]:
    settings, config = found.settings, model.config
    parameters = sum(math.prod(shape) for name, shape in model.shapes.items() if name in found.links)
    facts = {
        "Parameters": f"{parameters:,}",
        "Shape": f"{settings.num_layers} layers of width {settings.d_model:,} with {settings.num_heads} heads",
        "Vocabulary": f"{settings.vocab_rows:,} rows",
    }
    if found.head and found.head.labels:
        facts["Labels"] = ", ".join(found.head.labels)
    if not isinstance(model, RunModel):
        return facts | {"Converted from": public_name(model.reference)}
    facts |= {
        "Objective": config["objective"]["name"],
        "Optimizer": config["optimizer"]["name"],
        "Training": f"{model.step:,} steps, {model.checkpoint.progress.tokens:,} tokens, "
        f"in sequences of {config['data']['length']:,}",
    }
    if start := config.get("init_from"):
        facts["Started from"] = public_name(start)
    return facts


def public_name(reference: str) -> str:
    """A hub name as it is, and a folder without the path to it."""
    if is_url(reference):
        return as_path(reference).name
    path = Path(reference).expanduser()
    return path.resolve().name if path.is_absolute() or path.exists() else reference


def _as_text(text: str) -> str:
    """So that Markdown shows it as typed, on one line."""
    return re.sub(r"[\\`*_{}\[\]<>()#!|~&$:@]", r"\\\g<0>", " ".join(text.split()))

"""Writes a MODEL as a Hugging Face folder."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5x_lite.config.validate import build
from t5x_lite.data.tokenizers.base import Tokenizer
from t5x_lite.data.tokenizers.export import export_tokenizer
from t5x_lite.data.tokenizers.frames import Wrap, customary_wrap, frame_for
from t5x_lite.data.tokenizers.loading import load_tokenizer
from t5x_lite.data.tokenizers.templates import Template
from t5x_lite.errors import InputError
from t5x_lite.hub.export_folder import filled_whole, require_empty
from t5x_lite.hub.families import FAMILIES
from t5x_lite.hub.families.base import Family, Json
from t5x_lite.hub.families.electra import GENERATOR, generator_name
from t5x_lite.hub.families.tasks import TaskHead
from t5x_lite.hub.hub_model import TASK_KEY, HubModel
from t5x_lite.hub.links import EMBEDDING, HEAD, links
from t5x_lite.hub.matching import Match, match
from t5x_lite.hub.model_card import model_card
from t5x_lite.hub.pretrained import Pretrained
from t5x_lite.hub.prompt_form import (
    FORMS_KEY,
    PLAIN,
    always_opens,
    kept_task,
    objective_parts,
    pretraining_forms,
    prompt_forms,
)
from t5x_lite.hub.weight_files import write_weights
from t5x_lite.models.generator import generator_settings
from t5x_lite.models.settings import ModelSettings
from t5x_lite.storage.paths import AnyPath, as_path
from t5x_lite.wording import listed

logger = logging.getLogger(__name__)

_SEE_THE_PREFIX_WHOLE = {"prefix_lm", "span_corruption"}


@dataclass(frozen=True)
class _Network:
    """One of Transformers' models, and where in the MODEL its weights are."""

    settings: ModelSettings
    match: Match
    sources: dict[str, str]  # each weight's name in the MODEL


def export(
    model: Pretrained, out: str | AnyPath, *, dtype: str = "float32", shard_bytes: int = 4 * 10**9
) -> dict[str, Any]:
    """`out` must be new or empty. It is filled whole, or not at all."""
    out = as_path(out)
    require_empty(out)
    model, tokenizer = model.merged(), load_tokenizer(model.tokenizer_path)
    networks = _networks(model, tokenizer)
    written = {source for network in networks.values() for source in network.sources.values()}
    if left_out := model.shapes.keys() - written:
        logger.warning(f"These weights have no place in the export: {listed(sorted(left_out), 8)}.")
    if lacking := _lacking(networks[""]):
        logger.warning(
            f"{model.reference} lacks these weights, and so does the export: {listed(sorted(lacking), 8)}."
        )

    main, objectives = networks[""], {part["name"] for part in objective_parts(model.config["objective"])}
    if main.settings.layout == "decoder" and objectives & _SEE_THE_PREFIX_WHOLE:
        logger.warning(
            "This decoder was trained to read its prompt both ways, and Transformers reads it one way."
        )
    if main.match.caveat:
        logger.warning(main.match.caveat)
    if (task := kept_task(model)) is not None:
        objectives |= {"text_to_text"}  # also if a teacher's objective wraps it
        forms = prompt_forms(task, main.settings.layout, tokenizer)
        wording: Json = {TASK_KEY: task}
    else:
        forms = pretraining_forms(model, main.settings.layout, tokenizer)
        wording = {FORMS_KEY: list(map(json.loads, forms))} if forms else {}
    if forms and forms != PLAIN:
        logger.warning(f"In Transformers, write each prompt as in training: {' or '.join(forms)}.")
    with filled_whole(out) as draft:
        for subfolder, network in networks.items():
            (folder := draft / subfolder).mkdir(exist_ok=True)
            _write_configs(folder, network.match, dtype, wording)
            _write_weights(folder, model, network, dtype, shard_bytes)
            export_tokenizer(
                tokenizer,
                folder,
                wrap=_wrap(model, network, objectives, tokenizer),
                max_length=network.match.settings.max_positions or model.config["data"]["length"],
                token_types=network.settings.token_types > 1,
            )
        card = model_card(model, main.match, name=out.resolve().name, prompts=forms)
        (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
    return {"out": str(out), "class": main.match.class_name, "dtype": dtype}


def _networks(model: Pretrained, tokenizer: Tokenizer) -> dict[str, _Network]:
    """By the subfolder that each goes in."""
    shapes = model.shapes
    head = TaskHead.of(model.config["objective"], shapes)

    def network(settings: ModelSettings, origin: Family | None, source_of: Callable[[str], str]) -> _Network:
        candidates = links(origin, settings, head).keys() if origin else shapes.keys()
        sources = {name: source_of(name) for name in candidates if source_of(name) in shapes}
        found = match(
            settings, sources, tokenizer, length=model.config["data"]["length"], origin=origin, head=head
        )
        if settings.tie_embeddings and head is None:
            sources[HEAD] = EMBEDDING
        return _Network(settings, found, {name: sources[name] for name in found.links if name in sources})

    settings = build(ModelSettings, model.config["model"])
    try:
        networks = {"": network(settings, model.family if isinstance(model, HubModel) else None, str)}
    except InputError as error:
        raise InputError(f"Cannot export {model.reference}: {error}.") from error
    size = model.config["objective"].get("generator_size")
    if size is not None and any(name.startswith(f"{GENERATOR}.encoder.layers.") for name in shapes):
        try:
            generator = generator_settings(settings, size)
            networks[GENERATOR] = network(generator, FAMILIES["electra"], _in_generator)
        except InputError as error:
            logger.warning(f"The generator is left out: {error}.")
    return networks


def _lacking(network: _Network) -> list[str]:
    """An encoder without a head is whole as it is: it goes out as a class that has none."""
    is_headless = network.settings.layout == "encoder" and "model.head.bias" not in network.sources
    is_headless |= network.match.head is not None
    absent = [
        name for name in network.match.links if name.startswith("model.") and name not in network.sources
    ]
    return [name for name in absent if not (is_headless and name.startswith("model.head."))]


def _in_generator(name: str) -> str:
    return generator_name(name) if name.startswith("model.") else ""


def _wrap(model: Pretrained, network: _Network, objectives: set[str], tokenizer: Tokenizer) -> Wrap:
    """The special tokens that the model saw around a text."""
    settings = network.settings
    if model.is_imported and Template.of(tokenizer.pipeline.post_processor).adds_tokens:
        return "published"
    saw_no_pairs = settings.layout == "encoder" and not objectives & {"mlm_nsp", "mlm_sop"}
    if model.is_imported or network.match.head or saw_no_pairs:
        return frame_for(tokenizer, settings).wrap
    if "text_to_text" in objectives:
        return customary_wrap(tokenizer, settings)
    bos, eos = tokenizer.vocabulary.bos, tokenizer.vocabulary.eos
    opens = always_opens(objective_parts(model.config["objective"]))
    if settings.layout == "decoder":  # where one token both ends and opens, as in GPT-2, the custom is none
        return "bos" if opens and bos not in (None, eos) else "none"
    return "bos_eos" if (opens or settings.layout == "encoder") and bos is not None else "eos"


def _write_configs(folder: Path, found: Match, dtype: str, wording: Json) -> None:
    # Transformers renamed the key in 4.56.
    configs = {"config.json": found.config | {"dtype": dtype, "torch_dtype": dtype} | wording}
    if found.settings.layout != "encoder" and found.head is None:
        ids = {name: value for name, value in found.config.items() if name.endswith("_token_id")}
        if ids["bos_token_id"] is None:  # then the end of one document opened the next
            ids["bos_token_id"] = ids["eos_token_id"]
        configs["generation_config.json"] = ids
    for name, content in configs.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _write_weights(folder: Path, model: Pretrained, network: _Network, dtype: str, shard_bytes: int) -> None:
    host, sources = _on_the_host(), network.sources
    ours, theirs = network.settings.position_offset, network.match.settings.position_offset

    def adapted(name: str, array: np.ndarray) -> np.ndarray:
        if name.endswith(".positions.table") and network.settings.positions == "learned" and ours != theirs:
            return np.pad(array[ours:], ((theirs, 0), (0, 0)))
        return array

    def read(names: list[str]) -> dict[str, np.ndarray]:
        arrays = model.read({sources[name]: host for name in names})
        return {name: adapted(name, np.asarray(arrays[sources[name]])) for name in names}

    stored = model.shapes
    held = {name: network.match.links[name] for name in sources}
    shapes = {name: stored[source] for name, source in sources.items()}
    write_weights(folder, held, shapes, read, dtype=dtype, shard_bytes=shard_bytes)


def _on_the_host() -> NamedSharding:
    try:
        devices = jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        devices = jax.local_devices()
    return NamedSharding(Mesh(devices[:1], "host"), PartitionSpec())

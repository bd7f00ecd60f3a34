"""Makes built modules lean: marks their weights as frozen or compact, and adds to their projections.

It finds `Linear`s wherever they are, so no block, stack or attention needs to know of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from t5x_lite.errors import InputError, suggest
from t5x_lite.models.additions import Adapter, LoRA
from t5x_lite.models.layers import Linear
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.weights import Weight, stacked


def make_lean(modules: Sequence[nnx.Module | None], settings: ModelSettings) -> None:
    """In place, so that modules which share a weight still do."""
    if not (settings.is_frozen or settings.weight_bits or settings.weight_rank):
        return
    projections = [
        (name, linear) for name, linear in _all(Linear, modules) if linear.kernel.get_value().is_stacked
    ]
    _check_targets(settings.lora_targets or (), sorted({name for name, _ in projections}))

    for _, variable in _all(nnx.Variable, modules):
        weight = variable.get_value()
        is_token_table = weight.kind == "embedding" and weight.axes[0] == "vocab"
        # Four bits would cost a table, which often makes the logits too, far more than they cost a layer.
        bits = 8 if is_token_table and settings.weight_bits else None
        variable.set_value(replace(weight, frozen=settings.is_frozen, bits=bits))

    for name, linear in projections:
        kernel = linear.kernel.get_value()
        rank, depth = _useful_rank(kernel, settings.weight_rank), kernel.shape[0]
        linear.kernel.set_value(replace(kernel, bits=settings.weight_bits, rank=rank))
        if settings.lora_rank and name in (settings.lora_targets or [name]):
            linear.lora = nnx.data(stacked(LoRA(settings, settings.lora_rank, kernel), depth))
        if settings.adapter_width and linear.residual:
            linear.adapter = nnx.data(stacked(Adapter(settings, settings.adapter_width, kernel), depth))


def _all(kind: type, modules: Any) -> list[tuple[str, Any]]:
    """Each with the name of the attribute that holds it."""
    found = jax.tree.leaves_with_path(modules, is_leaf=lambda node: isinstance(node, kind))
    return [
        (jax.tree_util.keystr(path[-1:], simple=True), node) for path, node in found if isinstance(node, kind)
    ]


def _useful_rank(kernel: Weight, rank: int | None) -> int | None:
    inputs, outputs = kernel.shape[-2:]
    return rank if rank and rank * (inputs + outputs) < inputs * outputs else None


def _check_targets(targets: Sequence[str], names: Sequence[str]) -> None:
    for target in targets:
        if target not in names:
            raise InputError(f"model.lora_targets: the layers have no {target!r}. {suggest(target, names)}")

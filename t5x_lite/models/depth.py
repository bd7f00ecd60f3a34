"""Runs stacked layers one after another: scanned or unrolled, with or without rematerialization."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp

from t5x_lite.models.blocks.base import Block
from t5x_lite.models.layers import Hidden
from t5x_lite.models.settings import ModelSettings

# The named activations that each `model.remat` policy keeps for the backward pass.
KEPT = {
    "matmuls": ("qkv", "attention", "attention_output", "mlp"),
    "attention": ("qkv", "attention"),
    "qkv": ("qkv",),
    "full": (),
}

# From a layer, its input, its index and its window, to its output.
ApplyLayer = Callable[[Block, Hidden, jax.Array, int | None], Hidden]


def run_layers(
    apply: ApplyLayer, layers: Block, x: Hidden, depth: int, settings: ModelSettings, first: int = 0
) -> Hidden:
    """Runs the layers from `first` up to `depth`."""
    if first == depth:
        return x
    # Layers that differ in their band repeat with a period, so a scan runs over whole periods.
    period = (settings.attention == "banded" and settings.full_attention_every) or 1
    scanned = depth - (depth - first) % period if settings.scan_layers else first

    def apply_at(place: int, layer: Block | None, x: Hidden, index: jax.Array) -> Hidden:
        def run(layer: Any, x: Hidden, index: jax.Array) -> Hidden:
            return apply(layer, x, index, settings.window_of(place))

        if settings.remat != "none":
            policy = jax.checkpoint_policies.save_only_these_names(*KEPT[settings.remat])
            # A scan could do without the barrier of `prevent_cse`, but then a TPU holds more of a layer at once.
            run = jax.checkpoint(run, policy=policy, prevent_cse=True)
        return run(shared if layer is None else layer, x, index)

    def apply_period(x: Hidden, inputs: tuple[list[Block | None], jax.Array]) -> tuple[Hidden, None]:
        group, start = inputs
        for place, layer in enumerate(group):
            x = apply_at(first + place, layer, x, start + place)
        return x, None

    shared = unstack(layers, 1)[0] if settings.share_layers else None
    # Casting whole stacks first halves what FSDP gathers, and the gradients that are stacked back.
    own = (
        None
        if settings.share_layers
        else jax.tree.map(lambda w: w.astype(x.dtype) if w.ndim > 2 and w.dtype == jnp.float32 else w, layers)
    )
    if scanned > first:
        slices = (slice(first + place, scanned, period) for place in range(period))
        groups = [jax.tree.map(itemgetter(each), own) for each in slices]
        x, _ = jax.lax.scan(apply_period, x, (groups, jnp.arange(first, scanned, period)))
    rest = jax.tree.map(lambda w: w[scanned:depth], own)
    for index, layer in enumerate(unstack(rest, depth - scanned), start=scanned):
        x = apply_at(index, layer, x, jnp.asarray(index))
    return x


def unstack(layers: Block | None, count: int) -> list[Block | None]:
    """Unlike indexing, `jnp.unstack` has one concatenation as its gradient, not a sum of padded arrays."""
    leaves, structure = jax.tree.flatten(layers)
    pieces = [jnp.unstack(leaf) for leaf in leaves] if count else []
    return [jax.tree.unflatten(structure, [piece[index] for piece in pieces]) for index in range(count)]

"""DeBERTa's enhanced mask decoder (He et al. 2021), which brings in absolute positions only at the very end."""

from dataclasses import replace

import jax
from flax import nnx

from t5x_lite.errors import InputError
from t5x_lite.kernels.dropout import Seeds, branch
from t5x_lite.models.blocks.base import Block
from t5x_lite.models.depth import run_layers
from t5x_lite.models.inputs import Inputs
from t5x_lite.models.layers import Hidden
from t5x_lite.models.positions.learned import Learned
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.stacks.base import Stack

PASSES = 2


class MaskDecoder(nnx.Module):
    """Runs an encoder's last layer twice. Its keys and values stay the same, and its queries know their place."""

    def __init__(self, settings: ModelSettings) -> None:
        for name in ("stack", "block"):
            if getattr(settings, name) != "plain":
                raise InputError(
                    "The enhanced mask decoder reruns a plain last layer, which "
                    f"model.{name}={getattr(settings, name)} lacks. Use objective.name=mlm."
                )
        self.positions = Learned(replace(settings, embedding_dim=None, position_offset=0), causal=False)

    def __call__(self, encoder: Stack, x: Hidden, inputs: Inputs, seeds: Seeds | None) -> Hidden:
        """In place of `encoder(x, inputs, seeds)`."""
        settings, last, positions = encoder.settings, encoder.depth - 1, inputs.positions()
        x = encoder.run(range(last), encoder.enter(x, inputs, positions, seeds), inputs, seeds, None)
        view = encoder.view(inputs).banded(settings.window_of(last))

        def apply(layer: Block, queries: Hidden, index: jax.Array, _: int | None) -> Hidden:
            memory = x if settings.norm_place == "post" else layer.attention_norm(x)
            return layer(queries, replace(view, memory=memory), None, branch(seeds, 2 + last + index))

        layer = jax.tree.map(lambda w: w[-1:], encoder.layers)
        repeating = replace(settings, share_layers=True)
        hidden = run_layers(apply, layer, self.positions.embed(x, positions), PASSES, repeating)
        return encoder.leave(hidden, seeds)

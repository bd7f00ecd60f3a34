"""An encoder or a decoder: from token embeddings to final hidden states."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from t5x_lite.kernels.attention.mask import Mask
from t5x_lite.kernels.dropout import Seeds, branch, dropout
from t5x_lite.models.attention import ATTENTIONS
from t5x_lite.models.attention.base import View
from t5x_lite.models.attention.disentangled import Disentangled
from t5x_lite.models.blocks import BLOCKS
from t5x_lite.models.blocks.base import Block
from t5x_lite.models.depth import run_layers
from t5x_lite.models.inputs import Inputs
from t5x_lite.models.layers import Embedding, Hidden, Linear, Norm
from t5x_lite.models.load import Held, Load
from t5x_lite.models.positions import POSITIONS
from t5x_lite.models.positions.base import PositionIds
from t5x_lite.models.positions.distances import Distances
from t5x_lite.models.scales import embedding_std
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.weights import stacked
from t5x_lite.parallel.sharding import constrain


@dataclass(frozen=True)
class Encoded:
    """An encoder's output, with the inputs that say which of it is padding or another document's."""

    hidden: Hidden
    inputs: Inputs


class Stack(nnx.Module):
    def __init__(self, settings: ModelSettings, depth: int, *, causal: bool, cross: bool = False) -> None:
        self.settings, self.depth, self.causal = settings, depth, causal
        narrow, width, types = settings.embedding_width, settings.d_model, settings.token_types
        self.positions = POSITIONS.find(settings.positions)(settings, causal=causal)
        reads_distances = issubclass(ATTENTIONS.find(settings.attention), Disentangled)
        self.distances = Distances(settings) if reads_distances else None
        self.token_types = Embedding(types, narrow, std=embedding_std(settings)) if types else None
        self.embedding_norm = Norm(settings, narrow) if settings.embedding_norm else None
        self.embedding_projection = (
            None
            if settings.embedding_dim is None
            else Linear(settings, (narrow, width), (None, "embed"), bias=True)
        )
        self.layers = stacked(
            BLOCKS.find(settings.block)(settings, cross=cross), 1 if settings.share_layers else depth
        )
        self.final_norm = None if settings.norm_place == "post" else Norm(settings, width)

    def __call__(
        self, x: Hidden, inputs: Inputs, seeds: Seeds | None, encoded: Encoded | None = None
    ) -> Hidden:
        x = self.enter(x, inputs, inputs.positions(), seeds)
        return self.leave(self.transform(x, inputs, seeds, encoded), seeds)

    def transform(self, x: Hidden, inputs: Inputs, seeds: Seeds | None, encoded: Encoded | None) -> Hidden:
        """Through all the layers."""
        return self.run(range(self.depth), x, inputs, seeds, encoded)

    def run(
        self, layers: range, x: Hidden, inputs: Inputs, seeds: Seeds | None, encoded: Encoded | None
    ) -> Hidden:
        """Through some consecutive layers."""
        view, cross_view = self.view(inputs), self.cross_view(inputs, encoded)

        def apply(layer: Block, x: Hidden, index: jax.Array, window: int | None) -> Hidden:
            return layer(x, view.banded(window), cross_view, branch(seeds, 2 + index))

        return run_layers(apply, self.layers, x, layers.stop, self.settings, layers.start)

    def view(self, inputs: Inputs) -> View:
        distances = np.arange(1 - inputs.ids.shape[1], inputs.ids.shape[1])
        return View(
            replace(_mask(inputs, inputs), causal=self.causal, prefix=inputs.prefix),
            rotate=self.positions.rotation(inputs.positions()),
            bias=self.positions.bias(distances),
            learned_bias=self.positions.learned_bias,
            distances=None if self.distances is None else self.distances(distances),
        )

    def cross_view(self, inputs: Inputs, encoded: Encoded | None) -> View | None:
        return None if encoded is None else View(_mask(inputs, encoded.inputs), memory=encoded.hidden)

    def leave(self, x: Hidden, seeds: Seeds | None) -> Hidden:
        if self.final_norm is not None:
            x = self.final_norm(x)
        return dropout(x, self.settings.dropout, branch(seeds, 1)) if self.settings.output_dropout else x

    def enter(self, x: Hidden, inputs: Inputs, positions: PositionIds, seeds: Seeds | None) -> Hidden:
        """From token embeddings to the first layer's input."""
        x = self.positions.embed(x, positions)
        if self.token_types is not None:
            types = inputs.types
            if types is None or self.settings.token_types == 1:
                types = jnp.zeros((1, 1), jnp.int32)
            x = x + self.token_types(types, x.dtype)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x)
        x = dropout(x, self.settings.dropout, branch(seeds, 0))
        if self.embedding_projection is not None:
            x = self.embedding_projection(x)
        return constrain(x, "batch", "length", "embed")

    @classmethod
    def lengths(cls, settings: ModelSettings, depth: int, length: int) -> list[int]:
        """The length of the sequence that each layer runs on."""
        return [length] * depth

    @classmethod
    def flops(
        cls, settings: ModelSettings, depth: int, length: int, *, causal: bool, encoded: int = 0
    ) -> float:
        """For one row."""
        block = BLOCKS.find(settings.block)
        return 2 * length * (settings.embedding_dim or 0) * settings.d_model + sum(
            block.flops(settings, own, causal=causal, window=settings.window_of(layer), encoded=encoded)
            for layer, own in enumerate(cls.lengths(settings, depth, length))
        )

    @classmethod
    def held(cls, load: Load, depth: int) -> list[Held]:
        """The activations of each layer."""
        block, lengths = BLOCKS.find(load.settings.block), cls.lengths(load.settings, depth, load.length)
        by_length = {length: block.held(replace(load, length=length)) for length in set(lengths)}
        return [by_length[length] for length in lengths]


def _mask(queries: Inputs, keys: Inputs) -> Mask:
    if queries.is_whole and keys.is_whole:
        return Mask()
    return Mask(queries.segment_ids(), keys.segment_ids(), packed=queries.is_packed or keys.is_packed)

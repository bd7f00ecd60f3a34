"""MobileBERT's embeddings: narrow vectors of a token and its two neighbours, projected to the full width."""

from dataclasses import replace

import jax.numpy as jnp

from t5x_lite.errors import InputError
from t5x_lite.kernels.dropout import Seeds
from t5x_lite.models.blocks.bottleneck import NoNorm
from t5x_lite.models.inputs import Inputs
from t5x_lite.models.layers import Hidden, Linear
from t5x_lite.models.positions.base import PositionIds
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.stacks.base import Stack


class TrigramStack(Stack):
    def __init__(self, settings: ModelSettings, depth: int, *, causal: bool, cross: bool = False) -> None:
        if causal:
            raise InputError(
                "model.stack=trigram reads each token's successor: it needs model.layout=encoder."
            )
        # Positions and segments are added after the projection, at the full width.
        super().__init__(replace(settings, embedding_dim=None), depth, causal=False)
        self.settings, width = settings, settings.d_model
        self.trigrams = Linear(settings, (3 * settings.embedding_width, width), (None, "embed"), bias=True)
        if settings.embedding_norm:
            self.embedding_norm = NoNorm(settings, width)

    def enter(self, x: Hidden, inputs: Inputs, positions: PositionIds, seeds: Seeds | None) -> Hidden:
        segments = jnp.pad(inputs.segment_ids(), ((0, 0), (1, 1)))
        padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
        # Padding and other documents count as zeros, like what lies past the ends of the row.
        after, before = (
            jnp.where((segments[:, side] == segments[:, 1:-1])[..., None], padded[:, side], 0)
            for side in (slice(2, None), slice(None, -2))
        )
        projected = self.trigrams(jnp.concatenate([after, x, before], axis=-1))
        return super().enter(projected, inputs, positions, seeds)

    @classmethod
    def flops(
        cls, settings: ModelSettings, depth: int, length: int, *, causal: bool, encoded: int = 0
    ) -> float:
        layers = super().flops(replace(settings, embedding_dim=None), depth, length, causal=causal)
        return layers + 6 * length * settings.embedding_width * settings.d_model

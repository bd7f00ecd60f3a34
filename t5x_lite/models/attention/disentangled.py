"""DeBERTa's attention (He et al. 2021): content meets content, and each of query and key meets their distance."""

import functools

import jax.numpy as jnp

from t5x_lite.kernels.attention.relative_bias import spread
from t5x_lite.kernels.dropout import Seeds
from t5x_lite.models.attention.base import View
from t5x_lite.models.attention.by_distance import DistanceAttention, by_key, scores
from t5x_lite.models.layers import Linear
from t5x_lite.models.load import Held, Load
from t5x_lite.models.positions.base import Heads
from t5x_lite.models.scales import multiplied, query_multiplier
from t5x_lite.models.settings import ModelSettings

_TERMS = 3


class Disentangled(DistanceAttention):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        shape, bias = (settings.d_model, settings.num_heads * settings.head_width), settings.attention_biases
        projection = functools.partial(Linear, settings, shape, ("embed", "heads"))
        own = settings.distance_projections
        self.distance_query = multiplied(projection(bias=bias), query_multiplier(settings)) if own else None
        self.distance_key = projection(bias=bias and settings.key_biases) if own else None
        if not settings.key_biases:
            self.key.bias = None

    def mix(self, query: Heads, key: Heads, value: Heads, view: View, seeds: Seeds | None) -> Heads:
        assert view.distances is not None, "a stack gives this attention its vectors of distance"
        settings, length, key = self.settings, query.shape[1], self.for_each_head(key)
        vectors = view.distances.astype(query.dtype)
        as_queries, as_keys = (
            self.for_each_head(project(vectors).reshape(len(vectors), -1, settings.head_width))
            for project in (self.distance_query or self.query, self.distance_key or self.key)
        )
        logits = (
            scores("bqhd,bkhd->bhqk", query, key)
            + by_key(scores("bqhd,rhd->bhqr", query, as_keys))
            # Both terms take the vector of the same distance, as the published weights do. The paper flips it.
            + by_key(scores("bkhd,rhd->bhkr", key, as_queries[::-1])).swapaxes(2, 3)
        ) * (settings.attention_scale * _TERMS**-0.5)
        if view.bias is not None:
            logits += spread(view.bias, length)
        weights = self.softmax(logits, jnp.arange(length)[None], view.mask, seeds).astype(value.dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, self.for_each_head(value))

    @classmethod
    def mixing_flops(
        cls, settings: ModelSettings, queries: int, keys: int, *, causal: bool, window: int | None
    ) -> float:
        """Four products for each pair in place of two. The distances are projected once for a whole batch."""
        return 2 * super().mixing_flops(settings, queries, keys, causal=causal, window=window)

    @classmethod
    def mixing_held(cls, load: Load, keys: int) -> Held:
        return {"mixing": load.inner + (4 + load.number) * load.length * keys * load.heads}

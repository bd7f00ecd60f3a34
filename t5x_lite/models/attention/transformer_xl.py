"""Transformer-XL's attention (Dai et al. 2019): relative positions, and a memory of earlier segments.

A segment remembers the layer's input, never its output. So the recurrence needs no loop: each layer takes all
the segments of a row at once, each with the tokens before it as constants.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from t5x_lite.kernels.attention.relative_bias import spread
from t5x_lite.kernels.dropout import Seeds
from t5x_lite.kernels.padding import pad_to, round_up
from t5x_lite.models.attention.base import View
from t5x_lite.models.attention.by_distance import DistanceAttention, by_key, scores
from t5x_lite.models.layers import Hidden, Linear
from t5x_lite.models.load import Held, Load
from t5x_lite.models.positions.base import Heads
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.weights import Weight, parameter

Segments = Float[Array, "batch segments tokens heads dim"]


class TransformerXL(DistanceAttention):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        inner = settings.num_heads * settings.head_width
        self.distance_key = Linear(settings, (settings.d_model, inner), ("embed", "heads"), bias=False)
        self.content_bias = parameter(Weight((inner,), ("heads",), "vector"))  # the paper's u
        self.distance_bias = parameter(Weight((inner,), ("heads",), "vector"))  # and its v

    def __call__(self, x: Hidden, view: View, seeds: Seeds | None) -> Hidden:
        source = x if view.memory is None else view.memory
        # The memory still trains the projections. The compiler sees that both passes compute the same.
        remembered = self.keys_and_values(jax.lax.stop_gradient(source), view)
        query, (key, value) = self.queries(x, view), self.keys_and_values(source, view)
        return self.merge(self.mix(query, key, value, view, seeds, remembered))

    def mix(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        view: View,
        seeds: Seeds | None,
        remembered: tuple[Heads, Heads] | None = None,
    ) -> Heads:
        batch, length, heads, dim = query.shape
        size, memory = _extents(self.settings, length)
        keys, values = (
            self.for_each_head(jnp.concatenate([_before(old, size, memory), _cut(new, size)], axis=2))
            for old, new in zip(remembered or (key, value), (key, value), strict=True)
        )
        logits = self._logits(_cut(query, size), keys, view).reshape(batch, heads, -1, memory + size)
        places = jnp.arange(length)[:, None] // size * size + jnp.arange(-memory, size)
        weights = self.softmax(logits[:, :, :length], places, view.mask, seeds).astype(value.dtype)
        weights = pad_to(weights, 2, logits.shape[2]).reshape(batch, heads, -1, size, memory + size)
        return jnp.einsum("bhsqk,bskhd->bsqhd", weights, values).reshape(batch, -1, heads, dim)[:, :length]

    def _logits(self, queries: Segments, keys: Segments, view: View) -> Float[Array, "b h segments q k"]:
        (size, heads, dim), dtype = queries.shape[2:], queries.dtype
        distances = np.arange(1 - keys.shape[2], size)
        looks_ahead = not view.mask.causal or view.mask.prefix is not None
        needed = distances if looks_ahead else distances[distances <= 0]
        vectors = self.distance_key(_sinusoids(-needed, self.settings.d_model).astype(dtype))
        u, v = (
            bias[...].astype(dtype).reshape(heads, dim) for bias in (self.content_bias, self.distance_bias)
        )
        by_distance = scores("bsqhd,rhd->bhsqr", queries + v, vectors.reshape(-1, heads, dim))
        logits = scores("bsqhd,bskhd->bhsqk", queries + u, keys) + by_key(
            pad_to(by_distance, 4, len(distances))
        )
        logits *= self.settings.attention_scale
        if view.bias is None:
            return logits
        middle = view.bias.shape[1] // 2  # only padding is farther away than the bias reaches
        return logits + spread(view.bias[:, np.maximum(middle + distances, 0)], size)[:, None]

    @classmethod
    def packs_examples(cls, settings: ModelSettings) -> bool:
        return settings.segment_length is None  # or a segment's edge would cut them at chance places

    @classmethod
    def mixing_flops(
        cls, settings: ModelSettings, queries: int, keys: int, *, causal: bool, window: int | None
    ) -> float:
        """Three products for each pair in sight. The distances are projected once for a whole batch."""
        size, memory = _extents(settings, queries)
        starts = np.arange(0, queries, size)
        sizes = np.minimum(queries - starts, size)
        pairs = np.sum(sizes * (np.minimum(starts, memory) + sizes / (2 if causal else 1)))
        return 6 * float(pairs) * settings.num_heads * settings.head_width

    @classmethod
    def mixing_held(cls, load: Load, keys: int) -> Held:
        size, memory = _extents(load.settings, load.length)
        squares = (4 + load.number) * round_up(load.length, size) * (memory + size) * load.heads
        # The output, the queries with each of the two biases, and every segment's own keys and values.
        return {"mixing": squares + (3 + 2 * (memory + size) / size) * load.inner}


def _extents(settings: ModelSettings, length: int) -> tuple[int, int]:
    """The length of a segment and of its memory, as far as a row of this length has use for them."""
    size = min(settings.segment_length or length, length)
    memory = size if settings.memory_length is None else settings.memory_length
    return size, min(memory, round_up(length, size) - size)


def _cut(heads: Heads, size: int) -> Segments:
    batch, length, *rest = heads.shape
    return pad_to(heads, 1, round_up(length, size)).reshape(batch, -1, size, *rest)


def _before(heads: Heads, size: int, memory: int) -> Segments:
    """For each segment, the `memory` tokens before it, with zeros before the row's start."""
    segments, back = _cut(heads, size), -(-memory // size)
    delayed = jnp.pad(segments, ((0, 0), (back, 0), (0, 0), (0, 0), (0, 0)))
    earlier = [delayed[:, first : first + segments.shape[1]] for first in range(back)]
    return jnp.concatenate(earlier, axis=2)[:, :, -memory:] if memory else segments[:, :, :0]


def _sinusoids(distances: np.ndarray, width: int) -> Float[Array, "distances embed"]:
    """All the sines, then all the cosines."""
    frequencies = 10000.0 ** -(np.arange(0, width, 2) / width)
    angles = jnp.asarray(distances)[:, None] * frequencies.astype(np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)[:, :width]

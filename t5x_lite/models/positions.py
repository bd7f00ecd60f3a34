"""Position schemes. Each acts on the embeddings, on queries and keys, or on attention's logits."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_lite.errors import InputError
from t5x_lite.kernels.embedding import lookup
from t5x_lite.models.init import (
    embedding_std,
    nearby_bias,
    relative_bias_std,
    sinusoidal_start,
    starts_with_sinusoids,
)
from t5x_lite.models.layers import Hidden
from t5x_lite.models.params import Normal, parameter
from t5x_lite.models.settings import ModelSettings

Heads = Float[Array, "batch length heads dim"]
PositionIds = Int[Array, "#batch length"]


class Positions(nnx.Module):
    """A stack has one scheme, which its layers share. This base class gives no sense of order at all."""

    learned_bias: ClassVar[bool] = False

    def __init__(self, settings: ModelSettings, *, causal: bool, rngs: nnx.Rngs) -> None:
        self.settings = settings
        self.causal = causal

    def embed(self, x: Hidden, positions: PositionIds) -> Hidden:
        """Acts on the token embeddings."""
        return x

    def rotation(self, positions: PositionIds) -> Callable[[Heads], Heads]:
        """Returns what self-attention does to its queries and keys."""
        return lambda heads: heads

    def local_rotation(self, positions: PositionIds) -> Callable[[Heads], Heads] | None:
        """Returns what banded layers do instead, if anything."""
        return None

    def bias(self, distances: Int[np.ndarray, "distances"]) -> Float[Array, "heads distances"] | None:
        """Returns what is added to self-attention's logits, for each value of key index minus query index."""
        return None


class Learned(Positions):
    """Adds a learned vector for each position, as BERT and GPT do."""

    def __init__(self, settings: ModelSettings, *, causal: bool, rngs: nnx.Rngs) -> None:
        super().__init__(settings, causal=causal, rngs=rngs)
        assert settings.max_positions is not None, "the data's length is filled in before a network is built"
        shape = (settings.position_offset + settings.max_positions, settings.embedding_width)
        std = settings.position_init_std or embedding_std(settings)
        start = sinusoidal_start(settings, shape, std) if starts_with_sinusoids(settings) else Normal(std)
        self.table = parameter(shape, (None, "embed"), "embedding", start, rngs=rngs)

    def embed(self, x: Hidden, positions: PositionIds) -> Hidden:
        length = x.shape[1]
        table = self.table[...][self.settings.position_offset :]
        if length > len(table):  # JAX would clamp the index without a word
            raise InputError(
                f"Sequences of {length} tokens are longer than model.max_positions={len(table)}. "
                "Lower data.length, or raise that key."
            )
        # A single token is one that is being generated, and may stand anywhere.
        return x + lookup(table if length == 1 else table[:length], positions, x.dtype)


class Sinusoidal(Positions):
    """Adds the fixed sines and cosines of Vaswani et al. 2017."""

    def embed(self, x: Hidden, positions: PositionIds) -> Hidden:
        features = np.arange(x.shape[-1])
        frequencies = 10000.0 ** -(features // 2 * 2 / len(features))
        angles = positions[..., None] * frequencies.astype(np.float32)
        return x + jnp.where(features % 2 == 0, jnp.sin(angles), jnp.cos(angles)).astype(x.dtype)


class Relative(Positions):
    """Learns a bias for each head and bucket of relative distance, as T5 does."""

    learned_bias: ClassVar[bool] = True

    def __init__(self, settings: ModelSettings, *, causal: bool, rngs: nnx.Rngs) -> None:
        super().__init__(settings, causal=causal, rngs=rngs)
        shape = (settings.relative_buckets, settings.num_heads)
        random = Normal(relative_bias_std(settings))
        start = nearby_bias(settings, causal=causal) if settings.primed_attention else random
        if settings.relative_per_layer:
            depth = settings.decoder_depth if causal else settings.num_layers
            self.table = parameter((depth, *shape), ("layers", None, None), "embedding", start, rngs=rngs)
        else:
            self.table = parameter(shape, (None, None), "embedding", start, rngs=rngs)

    def bias(self, distances: Int[np.ndarray, "distances"]) -> Float[Array, "heads distances"]:
        count, farthest = self.settings.relative_buckets, self.settings.relative_max_distance
        if self.causal:
            buckets = _bucket(np.maximum(-distances, 0), count, farthest)
        else:
            buckets = _bucket(np.abs(distances), count // 2, farthest) + (distances > 0) * (count // 2)
        return self.table[...][..., buckets, :].mT


def _bucket(distances: np.ndarray, count: int, farthest: int) -> np.ndarray:
    """Returns each distance's bucket.

    Half the buckets hold one distance each. The rest widen geometrically up to `farthest`.
    """
    exact = count // 2
    # The nudge keeps a distance that lies exactly on an edge, such as 64, out of the bucket below.
    progress = np.log(np.maximum(distances, exact) / exact) / np.log(farthest / exact) + 1e-9
    wide = np.minimum(exact + (progress * (count - exact)).astype(int), count - 1)
    return np.where(distances < exact, distances, wide)


class Rotary(Positions):
    """Turns pairs of features by an angle that grows with the position (Su et al. 2021)."""

    def __init__(self, settings: ModelSettings, *, causal: bool, rngs: nnx.Rngs) -> None:
        super().__init__(settings, causal=causal, rngs=rngs)
        self.width = round(settings.head_width * settings.rotary_fraction)
        if self.width % 2 or self.width == 0:
            raise InputError(
                f"Rotary positions turn pairs of features, but model.rotary_fraction of a head of width "
                f"{settings.head_width} is {self.width}. Change it, or model.head_dim."
            )

    def rotation(self, positions: PositionIds) -> Callable[[Heads], Heads]:
        settings = self.settings
        frequencies, stretched = self._frequencies(settings.rotary_base), self._stretched_shares()
        frequencies *= 1 - stretched + stretched / settings.rotary_interpolation
        return self._rotation(positions, frequencies, settings.rotary_multiplier)

    def local_rotation(self, positions: PositionIds) -> Callable[[Heads], Heads] | None:
        base = self.settings.local_rotary_base
        return None if base is None else self._rotation(positions, self._frequencies(base), 1.0)

    def _frequencies(self, base: float) -> np.ndarray:
        return base ** -(np.arange(0, self.width, 2) / self.width)

    def _stretched_shares(self) -> np.ndarray | float:
        """Returns how far each pair of features follows `rotary_interpolation`, from 0 to 1."""
        settings, (few, many) = self.settings, self.settings.rotary_turns
        if settings.rotary_scaling == "linear":
            return 1.0
        turns = self._frequencies(settings.rotary_base) * settings.rotary_original_length / (2 * np.pi)
        if settings.rotary_scaling == "llama3":  # Grattafiori et al. 2024
            return np.clip((many - turns) / (many - few), 0, 1)
        # YaRN (Peng et al. 2023) draws its ramp over the pairs' numbers, rounded outwards.
        first, last = (
            np.log(turns[0] / np.array([many, few])) * self.width / (2 * np.log(settings.rotary_base))
        )
        first, last = max(np.floor(first), 0), min(np.ceil(last), self.width - 1)
        return np.clip((np.arange(len(turns)) - first) / (last - first or 1e-3), 0, 1)

    def _rotation(
        self, positions: PositionIds, frequencies: np.ndarray, gain: float
    ) -> Callable[[Heads], Heads]:
        settings, width = self.settings, self.width
        # Float32 throughout: bfloat16 cannot tell position 1,857 from 1,856.
        angles = positions[..., None, None] * frequencies.astype(np.float32)
        pair_axis = -1 if settings.rotary_interleaved else -2
        cos = gain * jnp.expand_dims(jnp.cos(angles), pair_axis)
        sin = gain * jnp.stack([-jnp.sin(angles), jnp.sin(angles)], axis=pair_axis)
        paired_shape = (width // 2, 2) if settings.rotary_interleaved else (2, width // 2)

        def rotate(heads: Heads) -> Heads:
            turning, still = jnp.split(heads, [width], axis=-1)
            pairs = turning.astype(jnp.float32).reshape(*heads.shape[:-1], *paired_shape)
            turned = pairs * cos + jnp.flip(pairs, pair_axis) * sin  # quicker than splitting and joining
            return jnp.concatenate([turned.reshape(turning.shape).astype(heads.dtype), still], axis=-1)

        return rotate


class Alibi(Positions):
    """Makes each head's attention fade linearly with distance (Press et al. 2022)."""

    def bias(self, distances: Int[np.ndarray, "distances"]) -> Float[Array, "heads distances"]:
        return jnp.asarray(-_slopes(self.settings.num_heads)[:, None] * np.abs(distances), jnp.float32)


def _slopes(heads: int) -> np.ndarray:
    """Returns a geometric series for the largest power of two, then every other slope of the next one's."""
    power = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return 2.0 ** (-8 * steps / power)

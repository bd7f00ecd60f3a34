"""Checksums of arrays, computed where they lie. Orbax restores a flipped bit without noticing."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    """Whole-number arithmetic, so the result is the same on any mesh and any platform."""
    return {name: int(value) for name, value in jax.device_get(_checksum_all(dict(arrays))).items()}


@jax.jit
def _checksum_all(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: _checksum(array) for name, array in arrays.items()}


def _checksum(array: jax.Array) -> jax.Array:
    """The sum, modulo 2³², of each element's scrambled bits times an odd number that marks its place."""
    unsigned = jnp.dtype(f"uint{8 * array.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(array, unsigned).astype(jnp.uint32)
    place = jnp.uint32(0)
    for axis, size in enumerate(array.shape):
        place = place * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return jnp.sum((bits ^ (bits >> 15)) * (2 * place + 1), dtype=jnp.uint32)

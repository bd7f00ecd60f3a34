"""Runs a self-attention kernel on each device's own rows and heads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from t5x_lite.kernels import devices


def on_each_share(
    kernel: Callable[..., jax.Array],
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    by_row: Any,
    by_head: Any = None,
) -> jax.Array:
    """`by_row` holds arrays that lead with the batch, and `by_head` those that lead with batch and heads.

    The kernel is given a key head for each query head.
    """
    batch, _, heads, _ = query.shape
    key, value = (jnp.repeat(x, heads // x.shape[2], axis=2).astype(query.dtype) for x in (key, value))
    batch_axes, head_axes = devices.split_over("batch", batch), devices.split_over("heads", heads)
    vectors = P(batch_axes, None, head_axes)
    in_specs = (vectors, vectors, vectors, P(batch_axes), P(batch_axes, head_axes))
    return devices.on_each_device(kernel, in_specs, vectors)(query, key, value, by_row, by_head)

"""Runs an attention kernel on each device's own rows and heads."""

import math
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
    *,
    by_row: Any = None,
    by_head: Any = None,
    by_both: Any = None,
    grouped: bool = False,
) -> jax.Array:
    """Calls `kernel(query, key, value, by_row, by_head, by_both)`, where the last three lead with those axes.

    Unless it takes `grouped` heads, the kernel is given a key head for each query head.
    """
    (batch, _, heads, _), key_heads = query.shape, key.shape[2]
    batch_axes, head_axes = devices.split_over("batch", batch), devices.split_over("heads", heads)
    ways = devices.ways("heads") if head_axes else 1
    copies = (math.lcm(key_heads, ways) if grouped else heads) // key_heads  # a device needs whole key heads
    key, value = (jnp.repeat(x, copies, axis=2).astype(query.dtype) for x in (key, value))
    vectors = P(batch_axes, None, head_axes)
    in_specs = (vectors, vectors, vectors, P(batch_axes), P(head_axes), P(batch_axes, head_axes))
    return devices.on_each_device(kernel, in_specs, vectors)(query, key, value, by_row, by_head, by_both)

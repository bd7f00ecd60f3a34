"""The few largest of a vocabulary's scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_GROUP = 128


def largest(
    scores: Float[Array, "... size"], count: int
) -> tuple[Float[Array, "... count"], Int[Array, "... count"]]:
    """As `jax.lax.top_k`, which XLA may turn into a sort of them all.

    They lie in the `count` groups whose own largest are highest, so only those groups are sorted.
    """
    *rows, size = scores.shape
    if size <= count * _GROUP:
        values, places = jax.lax.top_k(scores, count)
        return values, places
    padded = jnp.pad(scores, [(0, 0)] * len(rows) + [(0, -size % _GROUP)], constant_values=-jnp.inf)
    groups = padded.reshape(*rows, -1, _GROUP)
    best = jnp.sort(jax.lax.top_k(groups.max(-1), count)[1])  # in order, so that a tie goes to the first
    candidates = jnp.take_along_axis(groups, best[..., None], axis=-2).reshape(*rows, -1)
    values, places = jax.lax.top_k(candidates, count)
    return values, jnp.take_along_axis(best, places // _GROUP, axis=-1) * _GROUP + places % _GROUP

"""The few tokens that see all of their document, in Longformer and BigBird."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from t5x_lite.kernels import devices
from t5x_lite.kernels.attention.interface import attend
from t5x_lite.kernels.attention.mask import Mask
from t5x_lite.kernels.dropout import Seeds
from t5x_lite.models.positions.base import Heads
from t5x_lite.models.settings import ModelSettings


def with_global_tokens(
    settings: ModelSettings,
    mixed: Heads,
    is_global: Bool[Array, "#batch length"],
    vectors: tuple[Heads, Heads, Heads],
    mask: Mask,
    seeds: Seeds | None,
    *,
    most: int,
) -> Heads:
    """`mixed`, with full attention at the global tokens, of which a document has `most`.

    They move to the front of the row. What follows them counts as padding, which the kernels skip.
    """
    (query, key, value), (batch, length) = vectors, mixed.shape[:2]
    packed = mask.key_segments is not None and mask.packed
    segments = jnp.ones((batch, length), jnp.int32) if mask.key_segments is None else mask.key_segments
    is_global = is_global & (segments > 0)
    places = jnp.argsort(~is_global, axis=1, stable=True)[:, : length if packed else most]
    backend = settings.attention_backend
    if backend == "auto" and packed and devices.platform() == "tpu":
        backend = "blockwise"  # splash skips only what a static mask hides
    found = attend(
        _at(query, places),
        key,
        value,
        replace(mask, query_segments=_at(segments * is_global, places), key_segments=segments, packed=packed),
        scale=settings.attention_scale,
        dropout_rate=settings.attention_dropout_rate,
        seeds=seeds,
        backend=backend,
    )
    ranks = jnp.maximum(jnp.cumsum(is_global, axis=1) - 1, 0)
    return jnp.where(is_global[..., None, None], _at(found, ranks), mixed)


def _at(rows: jax.Array, places: Int[Array, "batch places"]) -> jax.Array:
    return jax.vmap(lambda row, places: row[places])(rows, places)

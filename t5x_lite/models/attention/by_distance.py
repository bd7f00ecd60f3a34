"""What Transformer-XL's and DeBERTa's attention share: logits in which tokens meet vectors of distance.

No fused kernel takes such a term, so these hold their logits whole.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t5x_lite.errors import InputError
from t5x_lite.kernels.attention.mask import Mask
from t5x_lite.kernels.dropout import Seeds, fold, keep_mask
from t5x_lite.models.attention.base import Attention
from t5x_lite.models.settings import ModelSettings


class DistanceAttention(Attention):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        if settings.attention_backend not in ("auto", "plain") and settings.layout != "encoder_decoder":
            raise InputError(
                f"model.attention_backend={settings.attention_backend} cannot score tokens against distances, "
                f"as model.attention={settings.attention} does. Set it to auto."
            )

    def for_each_head(self, shared: Float[Array, "... key_heads dim"]) -> Float[Array, "... heads dim"]:
        return jnp.repeat(shared, self.settings.num_heads // shared.shape[-2], axis=-2)

    def softmax(
        self,
        logits: Float[Array, "batch heads length keys"],
        places: Int[Array, "#length keys"],
        mask: Mask,
        seeds: Seeds | None,
    ) -> Float[Array, "batch heads length keys"]:
        """`places` are the keys' indices in the row. A query that sees no key gives zeros."""
        _, heads, length, _ = logits.shape
        start, stop = (end[:, None, :, None] for end in mask.key_ranges(length, length))
        logits += jnp.where((places >= start) & (places < stop), 0, -jnp.inf)
        peak = jax.lax.stop_gradient(logits).max(-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
        weights = jnp.exp(logits - peak)
        total = weights.sum(-1, keepdims=True)
        if seeds is not None and (rate := self.settings.attention_dropout_rate):
            query_seeds = fold(fold(seeds[:, None], jnp.arange(heads))[..., None], jnp.arange(length))
            weights, total = weights * keep_mask(query_seeds[..., None], places, rate), total * (1 - rate)
        return weights * (1 / jnp.where(total > 0, total, 1))


def scores(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def by_key(by_distance: Float[Array, "... queries queries+keys-1"]) -> Float[Array, "... queries keys"]:
    """result[i, j] = by_distance[i, j - i + queries - 1].

    Rows that are read back one too short each slip by one. Unlike a gather's, that gradient is no scatter.
    """
    *rest, queries, width = by_distance.shape
    if queries == 1:
        return by_distance
    slipped = by_distance.reshape(*rest, -1)[..., queries - 1 : -1].reshape(*rest, queries, width - 1)
    return slipped[..., : width - queries + 1]

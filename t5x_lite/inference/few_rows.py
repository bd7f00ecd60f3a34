"""Arranges weights for steps that multiply each by only a few rows, where reading it is the whole cost."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from t5x_lite.inference.stepping import Logits
from t5x_lite.kernels import devices
from t5x_lite.models.blocks.base import Block
from t5x_lite.models.depth import unstack
from t5x_lite.models.heads import VocabularyHead
from t5x_lite.models.layers import Hidden, Linear


@jax.jit
def separate_layers(layers: Block) -> list[Block]:
    """In the precision that they run in. A slice taken inside the loop would be a copy at every token."""
    settings = layers.settings

    def cast(weight: jax.Array) -> jax.Array:
        return weight.astype(settings.dtype) if weight.ndim > 2 and weight.dtype == jnp.float32 else weight

    separate = unstack(jax.tree.map(cast, layers), 1 if settings.share_layers else settings.decoder_depth)
    if devices.platform() == "cpu":
        separate = jax.tree.map(
            lambda part: _Transposed(part) if _is_plain(part) else part, separate, is_leaf=_is_plain
        )
    return [layer for layer in separate if layer is not None]


def next_logits(head: VocabularyHead, hidden: Hidden) -> Logits:
    if devices.platform() != "cpu":
        return head.logits(hidden)
    features, table, bias = head.factored(hidden)
    logits = _product(table, features)
    return logits if bias is None else logits + bias


class _Transposed(nnx.Module):
    def __init__(self, linear: Linear) -> None:
        self.kernel, self.bias = nnx.data(linear.kernel[...].T), linear.bias

    def __call__(self, x: jax.Array) -> jax.Array:
        y = _product(self.kernel, x).astype(x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


def _is_plain(part: Any) -> bool:
    """A projection that is one matrix and perhaps a bias: neither adapted nor compressed."""
    is_bare = type(part) is Linear and part.lora is None and part.adapter is None
    return is_bare and isinstance(part.kernel.get_value(), jax.Array)


def _product(matrix: jax.Array, x: jax.Array) -> jax.Array:
    """`x @ matrix.T`. XLA on a CPU repacks its right operand at every call, so the large one goes on the left."""
    columns = jnp.einsum("od,rd->or", matrix, x.reshape(-1, x.shape[-1]), preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(columns).T.reshape(*x.shape[:-1], -1)  # or XLA swaps them back

"""How far a student's softened distribution over the vocabulary is from a teacher's, a chunk at a time.

As in `vocabulary_loss`, each chunk's gradients are made beside its logits, so none are kept or made twice.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from t5x_lite.kernels import devices
from t5x_lite.kernels.vocabulary_loss import CHUNK_LOGITS
from t5x_lite.parallel.sharding import constrain

# Features, a table and perhaps a bias: the logits are features @ table.T + bias.
Factors = tuple[Float[Array, "batch length embed"], Float[Array, "vocab embed"], Float[Array, "vocab"] | None]


def divergence(student: jax.Array, teacher: jax.Array, temperature: float) -> jax.Array:
    """KL(teacher ‖ student) along the last axis, times T², which keeps its gradient's size (Hinton et al. 2015)."""
    own, taught = (jax.nn.log_softmax(x.astype(jnp.float32) / temperature) for x in (student, teacher))
    return temperature**2 * jnp.sum(jnp.exp(taught) * (taught - own), axis=-1)


def soft_target_loss(
    student: Factors,
    teacher: Factors,
    weights: Float32[Array, "batch length"],
    *,
    temperature: float,
    chunks: int | None = None,
) -> tuple[Float32[Array, ""], Float32[Array, "batch length"]]:
    """sum(weights * divergence), which has a gradient for the student, and each token's divergence.

    Rows that only one of the tables has are padding, and are left out.
    """
    vocab = min(len(student[1]), len(teacher[1]))
    if chunks is None:  # two models' logits are held together
        held = 2 * weights.size * vocab / devices.ways("batch") / devices.ways("vocab")
        chunks = math.ceil(held / CHUNK_LOGITS.get(devices.platform(), CHUNK_LOGITS["gpu"]))
    student, teacher = (
        (features, table[:vocab], None if bias is None else bias[:vocab])
        for features, table, bias in (student, teacher)
    )
    span = math.ceil(weights.shape[1] / chunks)
    total, losses = _loss(temperature, span, student, *jax.lax.stop_gradient((teacher, weights)))
    return total, jax.lax.stop_gradient(losses)


def _logits(features: jax.Array, table: jax.Array, bias: jax.Array | None) -> jax.Array:
    logits = jnp.einsum("nd,vd->nv", features, table, preferred_element_type=jnp.float32)
    return constrain(logits if bias is None else logits + bias, "batch", "vocab")


def _loss_and_gradients(
    temperature: float, span: int, student: Factors, teacher: Factors, weights: jax.Array
) -> tuple[Any, Any]:
    """A chunk is `span` positions of every row, so that each device keeps to its own rows."""
    (rows, length), (features, *head) = weights.shape, student

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % span)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, -1, span, *x.shape[2:]).swapaxes(0, 1).reshape(-1, rows * span, *x.shape[2:])

    def join(x: jax.Array) -> jax.Array:
        return (
            x.reshape(-1, rows, span, *x.shape[2:]).swapaxes(0, 1).reshape(rows, -1, *x.shape[2:])[:, :length]
        )

    def step(d_head: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        own_features, taught_features, chunk_weights = chunk
        logits, backward = jax.vjp(_logits, own_features, *head)
        own = jax.nn.log_softmax(logits / temperature)
        taught = jax.nn.log_softmax(_logits(taught_features, *teacher[1:]) / temperature)
        targets = jnp.exp(taught)
        losses = temperature**2 * jnp.sum(targets * (taught - own), axis=-1)
        d_features, *d_chunk = backward((jnp.exp(own) - targets) * (temperature * chunk_weights[:, None]))
        return jax.tree.map(jnp.add, d_head, d_chunk), (losses, d_features)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), head)
    d_head, by_token = jax.lax.scan(step, zeros, (split(features), split(teacher[0]), split(weights)))
    losses, d_features = map(join, by_token)
    return (jnp.sum(weights * losses), losses), (d_features, d_head[0].astype(student[1].dtype), d_head[1])


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(temperature: float, span: int, *operands: Any) -> tuple[jax.Array, jax.Array]:
    return _loss_and_gradients(temperature, span, *operands)[0]


def _scale_gradients(temperature: float, span: int, gradients: Any, cotangents: Any) -> Any:
    return jax.tree.map(lambda each: (each * cotangents[0]).astype(each.dtype), gradients), None, None


_loss.defvjp(_loss_and_gradients, _scale_gradients)

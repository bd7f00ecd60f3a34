"""The loss of a choice among a few: a label, a tag, or the place of an answer."""

import jax
import jax.numpy as jnp

from t5x_lite.kernels.dropout import Seeds, branch
from t5x_lite.objectives.base import Objective, Step, Term

_HEAD_BRANCH = 100  # of the dropout seeds, past the model's own


def head_seeds(step: Step) -> Seeds | None:
    return branch(step.dropout_seeds, _HEAD_BRANCH)


def choice_term(objective: Objective, logits: jax.Array, gold: jax.Array, weights: jax.Array) -> Term:
    """Cross-entropy over the last axis."""
    chosen = jnp.take_along_axis(logits, gold[..., None], -1)[..., 0]
    log_z = jax.nn.logsumexp(logits, -1)
    trained = regularized(objective, chosen, logits.mean(-1), log_z)
    return Term(jnp.sum(trained * weights), log_z - chosen, logits)


def regularized(objective: Objective, chosen: jax.Array, mean: jax.Array, log_z: jax.Array) -> jax.Array:
    """Cross-entropy with label smoothing and z-loss, from the right logit and the mean one."""
    smoothed = chosen + objective.label_smoothing * (mean - chosen)
    return log_z - smoothed + objective.z_loss * jnp.square(log_z)

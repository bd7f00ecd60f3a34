"""One training step, and one evaluation step, as pure functions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from t5x_lite.models.weights import Arrays, Networks
from t5x_lite.objectives.base import Objective, Step
from t5x_lite.objectives.example import Batch
from t5x_lite.parallel.sharding import constrain
from t5x_lite.training.optimizers.base import Optimizer
from t5x_lite.training.optimizers.update import updated
from t5x_lite.training.state import TrainState


@dataclass(frozen=True)
class Steps:
    networks: Networks
    objective: Objective
    optimizer: Optimizer
    microbatches: int
    last_step: int

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Arrays]:
        gradients, losses = self.gradients(state, batch)
        coefficients = self.objective.terms()
        loss = sum(coefficients[term] * value for term, value in losses.items())
        norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        rate = self.optimizer.rate(state.step, self.last_step)
        limit = self.optimizer.clip_norm
        clip = 1.0 if limit is None else limit / jnp.maximum(norm, limit)

        trained, slots = {}, {}
        for name, gradient in gradients.items():
            old = state.trained[name], state.slots[name]
            weight, count = self.networks.weights[name], state.step - state.skipped
            new = updated(self.optimizer, weight, old[0], gradient * clip, old[1], count=count, rate=rate)
            trained[name], slots[name] = jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, old)

        state = TrainState(state.step + 1, state.skipped + ~is_finite, trained, state.frozen, slots)
        metrics = {"loss": loss, "learning_rate": rate, "gradient_norm": norm, "skipped_steps": state.skipped}
        by_term = {f"{term}_loss": value for term, value in losses.items() if len(losses) > 1}
        return state, metrics | by_term

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Arrays, Arrays]:
        """The whole batch's gradient, and each term's mean loss."""
        batch, coefficients = self.objective.weighed(batch), self.objective.terms()
        totals = {term: batch[f"{term}_weights"].sum() for term in coefficients}
        scales = {term: 1 / jnp.where(total > 0, total, 1) for term, total in totals.items()}

        def share(trained: Arrays, rows: Batch) -> tuple[jax.Array, Arrays]:
            networks = self.networks.bind(trained | state.frozen)
            terms = self.objective.loss(
                networks, rows, Step(state.step, rows["seed"], training=True, last=self.last_step)
            )
            total = sum(coefficients[name] * scales[name] * term.total for name, term in terms.items())
            means = {name: scales[name] * _weighted(term.losses, rows, name) for name, term in terms.items()}
            return jnp.asarray(total), means

        def of_rows(rows: Batch) -> tuple[Arrays, Arrays]:
            gradients, losses = jax.grad(share, has_aux=True)(state.trained, rows)
            weights = self.networks.weights
            return {name: constrain(value, *weights[name].axes) for name, value in gradients.items()}, losses

        if self.microbatches == 1:
            return of_rows(batch)
        # Microbatch m takes every m-th row, so each device keeps the rows that it already holds.
        pieces = jax.tree.map(lambda x: x.reshape(-1, self.microbatches, *x.shape[1:]).swapaxes(0, 1), batch)
        zeros = jax.tree.map(jnp.zeros_like, (state.trained, scales))
        return jax.lax.scan(lambda sums, rows: (optax.tree.add(sums, of_rows(rows)), None), zeros, pieces)[0]

    def evaluate(self, weights: Arrays, batch: Batch, *, with_outputs: bool) -> Arrays:
        """Each term's weighted sum of losses, without dropout, and if asked its `<term>_outputs` too."""
        step = Step(jnp.asarray(self.last_step), batch["seed"], training=False, last=self.last_step)
        terms = self.objective.unwrapped().loss(self.networks.bind(weights), batch, step)
        results = {name: _weighted(term.losses, batch, name) for name, term in terms.items()}
        for name, term in terms.items():
            if with_outputs and isinstance(term.outputs, jax.Array):
                results[f"{name}_outputs"] = term.outputs
        return results


def _weighted(losses: jax.Array, batch: Batch, term: str) -> jax.Array:
    return jnp.sum(losses * batch[f"{term}_weights"])

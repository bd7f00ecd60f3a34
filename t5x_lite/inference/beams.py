"""Beam search. Its scores and its rules for stopping agree with Transformers'."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from t5x_lite.inference.largest import largest
from t5x_lite.inference.rules import Rules, Written
from t5x_lite.inference.stepping import Logits, Stepper, Tokens, of_beams


class Beams(NamedTuple):
    """Each row's, best first. An empty place scores minus infinity."""

    written: Written
    scores: Float[Array, "batch beams"]


class _Progress(NamedTuple):
    step: jax.Array
    state: Any
    latest: Tokens
    live: Beams  # scored by log-probability
    ended: Beams  # scored with the length penalty
    is_open: Bool[Array, "batch"]


def beam_search(stepper: Stepper, rules: Rules) -> Beams:
    def extend(now: _Progress) -> _Progress:
        step = now.step
        logits, state = stepper.advance(now.state, now.latest, step)
        totals = rules.apply(jax.nn.log_softmax(logits), now.live.written, step) + now.live.scores[..., None]

        # A text ends only if that is among the best moves of all. The best that do not end it live on.
        best, _, tokens = _best_moves(totals, now.live, step)
        ends = (rules.is_end(tokens) | rules.is_last(step)[:, None]) & now.is_open[:, None]
        scores = jnp.where(ends, best.scores / (step + 1.0) ** rules.search.length_penalty, -jnp.inf)
        ended = _merged(now.ended, Beams(best.written, scores))
        going_on = jnp.where(rules.is_end(jnp.arange(totals.shape[-1])), -jnp.inf, totals)
        live, parents, tokens = _best_moves(going_on, now.live, step)

        is_open = now.is_open & ~rules.is_last(step) & _may_improve(live, ended, rules, step)
        return _Progress(step + 1, stepper.follow(state, parents), tokens, live, ended, is_open)

    written = rules.nothing_written()
    none = Beams(written, jnp.full(written.shape[:2], -jnp.inf, jnp.float32))
    one = Beams(written, none.scores.at[:, 0].set(0))  # or all the beams would make the same moves
    first = _Progress(jnp.int32(0), stepper.start(), rules.prompts.last, one, none, rules.limits > 0)
    return jax.lax.while_loop(lambda now: now.is_open.any(), extend, first).ended


def _best_moves(totals: Logits, live: Beams, step: jax.Array) -> tuple[Beams, Tokens, Tokens]:
    """The beams that they lead to, those beams' parents, and their new tokens."""
    batch, beams, vocab = totals.shape
    scores, moves = largest(totals.reshape(batch, -1), beams)
    parents, tokens = jnp.divmod(moves, vocab)
    return Beams(of_beams(live.written, parents).at[..., step].set(tokens), scores), parents, tokens


def _merged(old: Beams, new: Beams) -> Beams:
    scores, best = jax.lax.top_k(jnp.concatenate([old.scores, new.scores], axis=1), old.scores.shape[1])
    return Beams(of_beams(jnp.concatenate([old.written, new.written], axis=1), best), scores)


def _may_improve(live: Beams, ended: Beams, rules: Rules, step: jax.Array) -> Bool[Array, "batch"]:
    search, worst = rules.search, ended.scores[:, -1]
    if search.early_stopping is True:
        return worst == -jnp.inf
    is_best_at_longest = search.early_stopping == "never" and search.length_penalty > 0
    length = rules.limits if is_best_at_longest else step + 1
    return live.scores[:, 0] / length.astype(jnp.float32) ** search.length_penalty > worst

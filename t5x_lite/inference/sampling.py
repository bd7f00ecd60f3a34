"""Writes one text for each row, by taking the likeliest token or by sampling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from t5x_lite.inference.largest import largest
from t5x_lite.inference.rules import NO_TOKEN, STUCK, Rules, Written
from t5x_lite.inference.search import Search
from t5x_lite.inference.stepping import Stepper, Tokens


class _Progress(NamedTuple):
    step: jax.Array
    state: Any
    latest: Tokens
    written: Written
    is_open: Bool[Array, "batch"]


def sample(stepper: Stepper, rules: Rules, seeds: UInt32[Array, "batch 2"]) -> Written:
    """A row's draws depend on its own seed alone, and so not on the batch or the mesh."""
    search, keys = rules.search, jax.random.wrap_key_data(seeds, impl="threefry2x32")

    def draw(key: jax.Array, logits: jax.Array, step: jax.Array) -> jax.Array:
        return jax.random.categorical(jax.random.fold_in(key, step), narrowed(logits, search))

    def write_one(now: _Progress) -> _Progress:
        logits, state = stepper.advance(now.state, now.latest, now.step)
        logits = rules.apply(logits, now.written, now.step)
        if search.is_sampling:
            tokens = jax.vmap(draw, (0, 0, None))(keys, logits, now.step).astype(jnp.int32)
        else:
            tokens = logits.argmax(-1).astype(jnp.int32)
        tokens = jnp.where(
            jnp.isfinite(jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0]), tokens, STUCK
        )
        written = now.written.at[..., now.step].set(jnp.where(now.is_open[:, None], tokens, NO_TOKEN))
        is_open = (
            now.is_open & (tokens[:, 0] != STUCK) & ~rules.is_end(tokens[:, 0]) & ~rules.is_last(now.step)
        )
        return _Progress(now.step + 1, state, tokens, written, is_open)

    first = _Progress(
        jnp.int32(0), stepper.start(), rules.prompts.last, rules.nothing_written(), rules.limits > 0
    )
    return jax.lax.while_loop(lambda now: now.is_open.any(), write_one, first).written


def narrowed(logits: Float[Array, "... vocab"], search: Search) -> Float[Array, "... vocab"]:
    """After the temperature, top-k and top-p, in that order."""
    logits = (logits - logits.max(-1, keepdims=True)) / (search.temperature or 1.0)
    if search.top_k is not None and search.top_k < logits.shape[-1]:
        least = largest(logits, search.top_k)[0].min(-1, keepdims=True)
        logits = jnp.where(logits >= least, logits, -jnp.inf)
    if search.top_p is not None and search.top_p < 1:
        chances = jax.nn.softmax(logits)
        logits = jnp.where(chances >= _least_chance(chances, search.top_p), logits, -jnp.inf)
    return logits


def _least_chance(chances: Float[Array, "... vocab"], total: float) -> Float[Array, "... 1"]:
    """The highest floor that leaves `total` at or above it.

    Positive floats are ordered as their bits are, so it is found a bit at a time, far sooner than by a sort.
    """

    def try_bit(index: jax.Array, bits: jax.Array) -> jax.Array:
        higher = bits | (1 << 29 - index)
        kept = jnp.where(chances >= higher.view(jnp.float32), chances, 0).sum(-1, keepdims=True)
        return jnp.where(kept >= total, higher, bits)

    return jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((*chances.shape[:-1], 1), jnp.int32)).view(jnp.float32)

"""What a search may write at each step: lengths, forced tokens and repeats."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from t5x_lite.inference.search import Search
from t5x_lite.inference.stepping import Logits, Prompts

NO_TOKEN = -1
STUCK = -2  # no token had a finite score
Written = Int[Array, "batch beams room"]  # the new tokens, and then NO_TOKEN


@dataclass(frozen=True)
class Rules:
    search: Search  # its `ends` are all of them
    prompts: Prompts
    limits: Int[Array, "batch"]  # the most new tokens in each row
    minimums: Int[Array, "batch"]
    known: int  # the tokenizer's size: an embedding may have more rows

    def nothing_written(self) -> Written:
        return jnp.full((len(self.limits), self.prompts.beams, self.prompts.room), NO_TOKEN, jnp.int32)

    def is_end(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.array(self.search.ends))

    def is_last(self, step: jax.Array) -> Bool[Array, "batch"]:
        return step + 1 >= self.limits

    def apply(self, scores: Logits, written: Written, step: jax.Array) -> Logits:
        """A forbidden token's score becomes minus infinity, and a forced one's 0."""
        search, ids = self.search, jnp.arange(scores.shape[-1])
        if search.repetition_penalty != 1:
            penalized = scores * jnp.where(
                scores < 0, search.repetition_penalty, 1 / search.repetition_penalty
            )
            scores = jnp.where(_flags(self._history(written), len(ids)), penalized, scores)
        if search.no_repeat_ngram:
            scores = jnp.where(_flags(self._would_repeat(written, step), len(ids)), -jnp.inf, scores)
        is_early = (step < self.minimums)[:, None, None]
        scores = jnp.where((ids >= self.known) | (is_early & self.is_end(ids)), -jnp.inf, scores)
        for token, is_due in ((search.first_token, step == 0), (search.last_token, self.is_last(step))):
            if token is not None:
                scores = jnp.where(is_due.reshape(-1, 1, 1), jnp.where(ids == token, 0, -jnp.inf), scores)
        return scores

    def _history(self, written: Written) -> Int[Array, "batch beams width+room"]:
        """Each prompt, moved right so that it meets what was written."""
        ids, lengths = self.prompts.ids, self.prompts.lengths
        places = jnp.arange(-ids.shape[1], 0) + lengths[:, None]
        prompt = jnp.where(places < 0, NO_TOKEN, jnp.take_along_axis(ids, jnp.maximum(places, 0), axis=1))
        return jnp.concatenate([jnp.repeat(prompt[:, None], written.shape[1], axis=1), written], axis=2)

    def _would_repeat(self, written: Written, step: jax.Array) -> jax.Array:
        """The tokens that have followed the latest n - 1 before."""
        history, lead = self._history(written), self.search.no_repeat_ngram - 1
        padded = jnp.pad(history, ((0, 0), (0, 0), (lead, 0)), constant_values=NO_TOKEN)
        latest = jax.lax.dynamic_slice_in_dim(padded, self.prompts.ids.shape[1] + step, lead, axis=2)
        matches = jnp.ones(history.shape, bool)
        for place in range(lead):
            matches &= padded[..., place : place + history.shape[2]] == latest[..., place, None]
        return jnp.where(matches, history, NO_TOKEN)


def _flags(tokens: Int[Array, "batch beams count"], size: int) -> Bool[Array, "batch beams size"]:
    def flag(row: jax.Array) -> jax.Array:
        return jnp.zeros(size, bool).at[jnp.where(row == NO_TOKEN, size, row)].set(True, mode="drop")

    return jax.vmap(jax.vmap(flag))(tokens)

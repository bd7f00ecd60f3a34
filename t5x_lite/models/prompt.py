"""Prompt tuning (Lester et al. 2021): trained vectors that stand before each text, as tokens would."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from t5x_lite.errors import InputError
from t5x_lite.models.inputs import Inputs
from t5x_lite.models.layers import Embedding, Hidden
from t5x_lite.models.scales import embedding_std
from t5x_lite.models.settings import ModelSettings


class Prompt(nnx.Module):
    """In a row, its vectors go by the ids -1, -2 and so on."""

    def __init__(self, settings: ModelSettings, tokens: int) -> None:
        self.settings, self.tokens = settings, tokens
        self.vectors = Embedding(tokens, settings.embedding_width, std=embedding_std(settings))

    def __call__(self, ids: jax.Array, dtype: jnp.dtype) -> Hidden:
        """Zeros for the ids of real tokens."""
        return self.vectors(-1 - ids, dtype)

    def before(self, inputs: Inputs) -> tuple[Inputs, Callable[[Hidden], Hidden]]:
        """Longer rows with the prompt before each text, and a function that takes its places out again.

        Shapes are fixed, so in a row of too many texts, the last prompt opens all those that remain.
        """
        count, length = self.tokens, inputs.ids.shape[1]
        copies = self.settings.prompts_per_row if inputs.is_packed else 1
        self._check_room(length, copies)
        texts = jnp.minimum(inputs.segment_ids(), copies) if inputs.is_packed else jnp.ones_like(inputs.ids)
        sizes = count + (texts[..., None] == jnp.arange(1, copies + 1)).sum(1)

        slots = jnp.arange(length + copies * count)
        is_past = slots[:, None] >= sizes.cumsum(1)[:, None]
        text, place = 1 + is_past.sum(2), slots - (is_past * sizes[:, None]).sum(2)
        source = jnp.clip(slots - text * count, 0, length - 1)
        is_used = text <= texts.max(1, keepdims=True)

        def spread(rows: jax.Array, in_prompt: jax.Array | int) -> jax.Array:
            return jnp.where(place < count, in_prompt, jnp.take_along_axis(rows, source, axis=1))

        longer = replace(
            inputs,
            ids=spread(inputs.ids, -1 - place),
            lengths=None if inputs.lengths is None else inputs.lengths + count,
            segments=jnp.where(is_used, text, 0) if inputs.is_packed else None,
            types=None if inputs.types is None else spread(inputs.types, 0),
            prefix=None if inputs.prefix is None else jnp.where(inputs.prefix > 0, inputs.prefix + count, 0),
        )
        moved = jnp.arange(length) + count * jax.lax.cummax(texts, axis=1)
        return longer, lambda hidden: jnp.take_along_axis(hidden, moved[..., None], axis=1)

    def _check_room(self, length: int, copies: int) -> None:
        settings, needed = self.settings, length + copies * self.tokens
        if settings.positions == "learned" and needed > (settings.max_positions or needed):
            raise InputError(
                f"A row of {length} tokens with {copies} × {self.tokens} for prompts is past "
                f"model.max_positions={settings.max_positions}. Lower data.length"
                f"{', model.prompts_per_row' if copies > 1 else ''} or model.prompt_tokens."
            )

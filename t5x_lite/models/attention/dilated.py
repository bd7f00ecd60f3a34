"""A sliding window with gaps (Beltagy et al. 2020): some heads see further, at the same cost."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from t5x_lite.errors import InputError
from t5x_lite.kernels.attention.mask import Mask
from t5x_lite.kernels.dropout import Seeds, branch, fold
from t5x_lite.kernels.padding import pad_to
from t5x_lite.models.attention.base import Attention, View
from t5x_lite.models.positions.base import Heads
from t5x_lite.models.settings import ModelSettings


class Dilated(Attention):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        if _banded_heads(settings) < 0:
            raise InputError(
                f"model.dilated_heads={settings.dilated_heads} is more than model.num_heads={settings.num_heads}."
            )

    def mix(self, query: Heads, key: Heads, value: Heads, view: View, seeds: Seeds | None) -> Heads:
        settings, heads, banded = self.settings, query.shape[2], _banded_heads(self.settings)
        key, value = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (key, value))
        mixed = []
        for index, (group, step) in enumerate(
            [(slice(banded), 1), (slice(banded, heads), settings.dilation)]
        ):
            if group.stop:
                own = replace(view, bias=None if view.bias is None else view.bias[group])
                vectors = [x[:, :, group] for x in (query, key, value)]
                mixed.append(self._in_steps(step, vectors, own, branch(seeds, index)))
        return jnp.concatenate(mixed, axis=2)

    def _in_steps(self, step: int, vectors: list[Heads], view: View, seeds: Seeds | None) -> Heads:
        """Tokens that lie whole steps apart make a row of their own, in which the window has no gaps."""
        (batch, length), mask, phases = vectors[0].shape[:2], view.mask, jnp.arange(step)
        short = -(-length // step)

        def dealt(x: jax.Array) -> jax.Array:
            x = pad_to(x, 1, short * step).reshape(batch, short, step, *x.shape[2:])
            return jax.lax.collapse(x.swapaxes(1, 2), 0, 2)

        segments = mask.key_segments
        if segments is None and length % step:
            segments = jnp.ones((batch, length), jnp.int32)
        segments = None if segments is None else dealt(segments)
        prefix = None if mask.prefix is None else (-((phases - mask.prefix[:, None]) // step)).ravel()
        packed = mask.packed and mask.key_segments is not None
        view = replace(
            view,
            mask=Mask(segments, segments, prefix, mask.causal, self.settings.window, packed),
            bias=None if view.bias is None else view.bias[:, (length - 1) % step :: step],
        )
        query, key, value = map(dealt, vectors)
        mixed = super().mix(
            query, key, value, view, None if seeds is None else fold(seeds[:, None], phases).ravel()
        )
        mixed = mixed.reshape(batch, step, *mixed.shape[1:]).swapaxes(1, 2)
        return jax.lax.collapse(mixed, 1, 3)[:, :length]

    @classmethod
    def mixing_flops(
        cls, settings: ModelSettings, queries: int, keys: int, *, causal: bool, window: int | None
    ) -> float:
        def in_steps(step: int) -> float:
            short = -(-keys // step)
            return step * Attention.mixing_flops(
                settings, short, short, causal=causal, window=settings.window
            )

        banded = _banded_heads(settings) / settings.num_heads
        return banded * in_steps(1) + (1 - banded) * in_steps(settings.dilation)


def _banded_heads(settings: ModelSettings) -> int:
    """Without any, tokens that are not whole steps apart would never meet."""
    return settings.num_heads - (settings.dilated_heads or max(settings.num_heads // 2, 1))

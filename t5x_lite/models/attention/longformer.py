"""Longformer (Beltagy et al. 2020): a sliding window, and global tokens that have projections of their own."""

from typing import ClassVar

import jax.numpy as jnp

from t5x_lite.kernels import devices
from t5x_lite.kernels.attention.block_sparse import UNUSED, attend_to_blocks
from t5x_lite.kernels.dropout import Seeds, branch
from t5x_lite.models.attention.base import Attention, Lacks, View, placed
from t5x_lite.models.attention.global_tokens import with_global_tokens
from t5x_lite.models.layers import Hidden
from t5x_lite.models.load import Held, Load
from t5x_lite.models.positions.base import Heads
from t5x_lite.models.settings import ModelSettings


class Longformer(Attention):
    lacks: ClassVar[Lacks] = {
        "causality": "its global tokens see the whole document",
        "bias": "its kernel adds none",
    }

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        twin = Attention(settings)
        self.global_query, self.global_key, self.global_value = twin.query, twin.key, twin.value

    def __call__(self, x: Hidden, view: View, seeds: Seeds | None) -> Hidden:
        source = x if view.memory is None else view.memory
        mixed = self.mix(self.queries(x, view), *self.keys_and_values(source, view), view, seeds)
        return self.merge(self.mix_globally(mixed, x, source, view, branch(seeds, -1)))

    def mix(self, query: Heads, key: Heads, value: Heads, view: View, seeds: Seeds | None) -> Heads:
        """Over the window and the global tokens, in one softmax."""
        settings, length, count = self.settings, query.shape[1], _global_count(self.settings)
        banded = view.banded(settings.window)
        if not count:
            return super().mix(query, key, value, banded, seeds)
        start, stop = view.mask.key_ranges(length, length)
        size = min(64 if devices.platform() == "cpu" else 128, max(settings.window - 1, 8))

        # A document that starts inside a block has its global tokens within reach. Only the block's first
        # token can belong to one that started before.
        reach, own = -(-(max(settings.window, count) - 1) // size), jnp.arange(-(-length // size))[:, None]
        near = own + jnp.arange(-reach, reach + 1)
        far = start[:, ::size, None] // size + jnp.arange(1 - (1 - count) // size)
        near = jnp.where((near >= 0) & (near < len(own)), near, UNUSED)
        far = jnp.where(far < own - reach, far, UNUSED)
        return attend_to_blocks(
            query,
            key,
            value,
            jnp.concatenate([jnp.broadcast_to(near, (len(far), *near.shape)), far], axis=-1)[:, None],
            [banded.mask.key_ranges(length, length), (start, jnp.minimum(start + count, stop))],
            size=size,
            scale=settings.attention_scale,
            dropout_rate=settings.attention_dropout_rate,
            seeds=seeds,
        )

    def mix_globally(self, mixed: Heads, x: Hidden, source: Hidden, view: View, seeds: Seeds | None) -> Heads:
        length, count = x.shape[1], _global_count(self.settings)
        if not count:
            return mixed
        vectors = (
            placed(self.split(self.global_query(x)), self.query_norm, view),
            placed(self.split(self.global_key(source)), self.key_norm, view),
            self.split(self.global_value(source)),
        )
        is_global = jnp.arange(length) < view.mask.key_ranges(length, length)[0] + count
        return with_global_tokens(self.settings, mixed, is_global, vectors, view.mask, seeds, most=count)

    @classmethod
    def mixing_flops(
        cls, settings: ModelSettings, queries: int, keys: int, *, causal: bool, window: int | None
    ) -> float:
        local = super().mixing_flops(settings, queries, keys, causal=False, window=settings.window)
        count, dim = min(_global_count(settings), keys), settings.head_width
        if not count:
            return local
        projections = 2 * settings.d_model * dim * (count * settings.num_heads + 2 * keys * settings.kv_heads)
        return local + projections + 2 * 4 * count * keys * settings.num_heads * dim

    @classmethod
    def held(cls, load: Load, *, cross: bool = False) -> Held:
        held = super().held(load)
        return held | {"qkv": 2 * held["qkv"]} if load.settings.global_tokens else held

    @classmethod
    def mixing_held(cls, load: Load, keys: int) -> Held:
        if not load.settings.global_tokens:
            return super().mixing_held(load, keys)
        return {"attention": 2 * load.inner, "mixing": load.inner}


def _global_count(settings: ModelSettings) -> int:
    """A tuned prompt stands before the text's global tokens, and is global with them."""
    return settings.global_tokens and settings.global_tokens + (settings.prompt_tokens or 0)

"""MobileBERT's layer (Sun et al. 2020): attention and a stack of MLPs at a narrow width, inside a wide stream."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from t5x_lite.errors import InputError
from t5x_lite.kernels.dropout import Seeds, branch, dropout
from t5x_lite.models.attention.base import View
from t5x_lite.models.blocks.base import Block, mlp_held
from t5x_lite.models.layers import MLP, Hidden, Linear, Norm
from t5x_lite.models.load import Held, Load, together
from t5x_lite.models.settings import ModelSettings
from t5x_lite.parallel.sharding import constrain


class NoNorm(Norm):
    """A norm's scale and bias, without its statistics."""

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32) * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class _Entrance(nnx.Module):
    def __init__(self, settings: ModelSettings) -> None:
        narrow = settings.bottleneck_dim
        self.dense = Linear(settings, (settings.d_model, narrow), ("embed", None), bias=settings.mlp_biases)
        self.norm = NoNorm(settings, narrow)

    def __call__(self, x: Hidden) -> Hidden:
        return self.norm(self.dense(x))


class _Reading(Linear):
    """An attention projection that reads some columns of its input."""

    def __init__(self, settings: ModelSettings, columns: range, heads: int) -> None:
        shape = len(columns), heads * settings.head_width
        super().__init__(settings, shape, ("embed", "heads"), bias=settings.attention_biases)
        self.columns = columns.start, columns.stop

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x[..., slice(*self.columns)])


class BottleneckBlock(Block):
    def __init__(self, settings: ModelSettings, *, cross: bool) -> None:
        _check(settings)
        inside, narrow, wide = _inside(settings), settings.bottleneck_dim, settings.d_model
        super().__init__(inside, cross=False)
        self.settings = settings
        self.entrance = _Entrance(settings)
        self.attention_entrance = None if settings.bottleneck_values else _Entrance(settings)
        if self.attention_entrance is not None:
            # Attention has one input, so it gets the narrow and the wide features side by side.
            self.attention.query = _Reading(inside, range(narrow), settings.num_heads)
            self.attention.key = _Reading(inside, range(narrow), settings.kv_heads)
            self.attention.value = _Reading(inside, range(narrow, narrow + wide), settings.kv_heads)
        self.attention_norm, self.mlp_norm = NoNorm(inside, narrow), NoNorm(inside, narrow)
        earlier = range(settings.stacked_mlps - 1)
        self.earlier_mlps = nnx.List([MLP(inside) for _ in earlier])
        self.earlier_mlp_norms = nnx.List([NoNorm(inside, narrow) for _ in earlier])
        self.exit = Linear(settings, (narrow, wide), (None, "embed"), bias=settings.mlp_biases, residual=True)
        self.exit_norm = NoNorm(settings, wide)

    def __call__(self, x: Hidden, view: View, cross_view: View | None, seeds: Seeds | None) -> Hidden:
        h = read = self.entrance(x)
        if self.attention_entrance is not None:
            read = jnp.concatenate([self.attention_entrance(x), x], axis=-1)
        h = self.attention_norm(h + self.attention(read, view, branch(seeds, 0)))
        assert self.mlp_norm is not None
        mlps = zip([*self.earlier_mlps, self.mlp], [*self.earlier_mlp_norms, self.mlp_norm], strict=True)
        for index, (mlp, norm) in enumerate(mlps):
            h = norm(h + mlp(h, branch(seeds, 2 + index)))
        x = self.exit_norm(x + dropout(self.exit(h), self.settings.dropout, branch(seeds, 1)))
        return constrain(x, "batch", "length", "embed")

    @classmethod
    def flops(
        cls, settings: ModelSettings, length: int, *, causal: bool, window: int | None, encoded: int = 0
    ) -> float:
        narrow, wide = settings.bottleneck_dim, settings.d_model
        more_mlps = (settings.stacked_mlps - 1) * narrow * settings.mlp_width * (2 + settings.gated_mlp)
        weights = more_mlps + 2 * narrow * wide
        if not settings.bottleneck_values:
            weights += narrow * wide + (wide - narrow) * settings.kv_heads * settings.head_width
        return Block.flops(_inside(settings), length, causal=causal, window=window) + 2 * length * weights

    @classmethod
    def held(cls, load: Load) -> Held:
        inside = replace(load, settings=_inside(load.settings))
        # A NoNorm needs its input for its scale's gradient, and there is one at each entrance and the exit.
        ends = {"input": load.stream - inside.stream, "ends": load.stream + 3 * inside.stream}
        return together(Block.held(inside), ends, *[mlp_held(inside)] * (load.settings.stacked_mlps - 1))


def _inside(settings: ModelSettings) -> ModelSettings:
    """Those of a plain block as wide as the bottleneck."""
    return replace(
        settings,
        d_model=settings.bottleneck_dim,
        head_dim=settings.head_width,
        mlp_dim=settings.mlp_width,
        embedding_dim=None,
    )


def _check(settings: ModelSettings) -> None:
    needs = {
        "model.layout=encoder": settings.layout == "encoder",
        "model.norm_place=post": settings.norm_place == "post",
        "model.attention=full or banded": settings.attention in ("full", "banded"),
        "model.mup_base_width=None": settings.mup_base_width is None,
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise InputError(f"model.block=bottleneck needs {' and '.join(unmet)}.")

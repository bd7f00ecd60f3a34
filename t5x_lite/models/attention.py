"""Multi-head attention, with its key/value cache.

Shapes: B is the batch, L the queries, S the keys, H the query heads, K the key heads and E a head's width.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.errors import InputError
from t5x_lite.kernels.attention.case import Case
from t5x_lite.kernels.attention.choice import choose
from t5x_lite.kernels.attention.interface import attend
from t5x_lite.kernels.attention.mask import Mask, within
from t5x_lite.kernels.dropout import Seeds, branch
from t5x_lite.kernels.vocabulary_loss import softcapped
from t5x_lite.models.cost import ActivationBytes, ActivationShape
from t5x_lite.models.init import aim_at_neighbours, multiplied, query_multiplier, starts_with_sinusoids
from t5x_lite.models.layers import Hidden, Linear, Norm
from t5x_lite.models.parts import ATTENTIONS, POSITIONS
from t5x_lite.models.positions import Heads, PositionIds, Positions
from t5x_lite.models.settings import ModelSettings
from t5x_lite.parallel.sharding import constrain

Demand = Literal["causality", "bias", "dropout", "packing", "prefix"]
Lacks = Mapping[Demand, str]

# How a refusal names each, and the fix.
_REFUSALS: dict[Demand, tuple[str, str]] = {
    "causality": ("a decoder", "Use an encoder or an encoder-decoder, or model.attention=banded."),
    "bias": ("positions that bias the logits", "Set model.positions to learned, sinusoidal or rotary."),
    "dropout": ("dropout on attention", "Set model.attention_dropout=0."),
    "packing": ("rows of packed documents", "Set objective.document_boundaries=false."),
    "prefix": ("a prefix whose tokens see each other", "Use causal_lm, or an encoder-decoder."),
}


Slots = Float[Array, "batch key_heads slots dim"]


@dataclass(frozen=True)
class Context:
    """The attention mask, the position information and the dropout seeds for one layer or sublayer."""

    mask: Mask
    seeds: Seeds | None = None  # one for each row in training, and None otherwise
    positions: PositionIds | None = None  # each token's place in its document
    is_token: Bool[Array, "batch length"] | None = None  # false for padding, if there is any
    rotation: Callable[[Heads], Heads] | None = None
    local_rotation: Callable[[Heads], Heads] | None = None  # takes its place in a banded layer
    bias: Float[Array, "*layers heads distances"] | None = None
    softcap: float | None = None
    layer: int | jax.Array = 0  # its number in the stack
    learned_bias: bool = False
    dropout_rate: float = 0.0
    backend: str = "auto"
    memory: Hidden | None = None  # what keys and values are made from, if not the layer's input
    cross: "Context | None" = None  # for cross-attention, where there is an encoder
    shared: Mapping[str, Any] = field(default_factory=dict)  # see `Attention.shared_modules`
    cache: "KVCache | None" = None
    after_attention: Callable[[Hidden], Hidden] | None = None  # see `Stack.interleaved`

    @classmethod
    def over(
        cls,
        memory: Hidden,
        settings: ModelSettings,
        segments: tuple[jax.Array, jax.Array] | None = None,
    ) -> "Context":
        """Returns a context in which `Attention` reads `memory`.

        `segments` has a number for each query and each key, rising from 1 along a row, with 0 for padding at its
        end. A query then sees only the keys with its own number.
        """
        return cls(Mask(*segments or ()), backend=settings.attention_backend, memory=memory)

    def attend(self, query: Heads, key: Heads, value: Heads, *, scale: float | None = None) -> Heads:
        """Returns each query's blend of the values, with positions, the mask, dropout and the cache applied."""
        query, key = self.rotate(query), self.rotate(key)
        scale = scale or query.shape[-1] ** -0.5
        if (
            self.cache is not None
            and (mixed := self.cache.attend(query, key, value, self, scale)) is not None
        ):
            return mixed
        return attend(
            query,
            key,
            value,
            self.mask,
            scale=scale,
            softcap=self.softcap,
            bias=self.bias,
            learned_bias=self.learned_bias,
            dropout_rate=0.0 if self.seeds is None else self.dropout_rate,
            seeds=self.seeds,
            backend=self.backend,
        )

    def rotate(self, heads: Heads) -> Heads:
        return heads if self.rotation is None else self.rotation(heads)

    def dense_mask(self, length: int) -> Bool[Array, "#batch length keys"]:
        """Returns which keys each query sees, for attention that does its own softmax."""
        keys = length if self.memory is None else self.memory.shape[1]
        return within(self.mask.key_ranges(length, keys), keys)

    def branch(self, index: int | jax.Array) -> "Context":
        """Returns it with other dropout seeds. Give each sublayer a branch of its own."""
        return replace(self, seeds=branch(self.seeds, index))

    def banded(self, window: int | None) -> "Context":
        return replace(self, mask=replace(self.mask, window=window))

    def for_layer(self, layer: int | jax.Array, window: int | None) -> "Context":
        """Narrows a stack's context to one layer: its band, and its own positions where layers differ in those."""
        return replace(
            self.banded(window),
            layer=layer,
            rotation=(window and self.local_rotation) or self.rotation,
            bias=self.bias[layer] if self.bias is not None and self.bias.ndim == 3 else self.bias,
        )

    def for_cross_attention(self) -> "Context":
        assert self.cross is not None, "only the decoder of an encoder-decoder has cross-attention"
        return replace(self.cross, seeds=self.seeds)


@dataclass
class KVCache:
    """Holds a layer's keys and values during one pass: a pair for each call of `Context.attend`, in order.

    Without `past`, the pass reads a prompt and only fills it. With it, the pass decodes one token for each beam.
    """

    past: Sequence[tuple[Slots, Slots]] | None = None
    slot: jax.Array | None = None  # where the new keys go. Cross-attention adds none.
    visible: Bool[Array, "batch #beams slots"] | None = None
    ago: Int[Array, "batch slots"] | None = None  # how far each slot lies behind the new tokens
    bias: Float[Array, "batch heads slots"] | None = None
    entries: list[tuple[Slots, Slots]] = field(default_factory=list)

    def attend(self, query: Heads, key: Heads, value: Heads, context: Context, scale: float) -> Heads | None:
        """Returns None where the ordinary kernel is to attend."""
        keys, values = (constrain(x.swapaxes(1, 2), "batch", "heads", None, None) for x in (key, value))
        if self.past is None:
            self.entries.append((keys, values))
            return None
        old = self.past[len(self.entries)]
        if self.slot is None:  # the compiler drops the projections that made the new ones
            keys, values = old
        else:
            keys = jax.lax.dynamic_update_slice_in_dim(old[0], keys, self.slot, axis=2)
            values = jax.lax.dynamic_update_slice_in_dim(old[1], values, self.slot, axis=2)
        self.entries.append((keys, values))

        assert self.visible is not None
        visible, window, (batch, beams, heads, dim) = self.visible, context.mask.window, query.shape
        if window is not None and self.ago is not None:
            visible = visible & (self.ago < window)[:, None]
        # Queries that share a key head become more rows of one product.
        query_BKLE = query.swapaxes(1, 2).reshape(batch, keys.shape[1], -1, dim)
        logits_BKLS = jnp.einsum("bkle,bkse->bkls", query_BKLE, keys, preferred_element_type=jnp.float32)
        logits_BHLS = softcapped(logits_BKLS.reshape(batch, heads, beams, -1) * scale, context.softcap)
        if self.bias is not None:
            logits_BHLS += self.bias[:, :, None]
        weights_BHLS = jax.nn.softmax(jnp.where(visible[:, None], logits_BHLS, -jnp.inf)).astype(values.dtype)
        mixed_BKLE = jnp.einsum("bkls,bkse->bkle", weights_BHLS.reshape(logits_BKLS.shape), values)
        return mixed_BKLE.reshape(batch, heads, beams, dim).swapaxes(1, 2)


class Attention(nnx.Module):
    """Projects to queries, keys and values, mixes them, and projects back. Most patterns replace only `mix`."""

    lacks: ClassVar[Lacks] = {}  # what the pattern cannot serve, and why
    has_last_position = False  # it has weights for each of `model.max_positions` places

    def __init__(self, settings: ModelSettings, *, rngs: nnx.Rngs) -> None:
        self.refuse(
            settings,
            causality=settings.layout == "decoder",
            bias=POSITIONS.find(settings.positions).bias is not Positions.bias,
            dropout=settings.attention_dropout_rate > 0,
        )
        is_variant = type(self).__module__.startswith("t5x_lite.models.variants")
        if is_variant and (settings.attention_softcap or settings.qk_norm_across_heads):
            raise InputError(
                f"model.attention={settings.attention} takes neither model.attention_softcap nor "
                "model.qk_norm_across_heads."
            )
        self.settings = settings
        width, dim, bias = settings.d_model, settings.head_width, settings.attention_biases
        inner, kv_inner = settings.num_heads * dim, settings.kv_heads * dim
        # T5 folds the usual scaling of the logits into the queries' initial values. A norm would undo that.
        gain = 1.0 if settings.scale_attention or settings.mup_base_width else dim**-0.5
        query_gain = gain if settings.init == "fan_in" else 1.0
        to_heads = functools.partial(Linear, settings, width, axes=("embed", "heads"), bias=bias, rngs=rngs)
        head_norm = functools.partial(Norm, settings, axis=None, rngs=rngs)
        query_width, key_width = (inner, kv_inner) if settings.qk_norm_across_heads else (dim, dim)
        factor = query_multiplier(settings)
        self.query = multiplied(to_heads(inner, gain=query_gain), 1.0 if settings.qk_norm else factor)
        self.key, self.value = to_heads(kv_inner), to_heads(kv_inner)
        if starts_with_sinusoids(settings):
            aim_at_neighbours(self.query.kernel, self.key.kernel, settings)
        bias = bias if settings.attention_output_bias is None else settings.attention_output_bias
        self.output = Linear(settings, inner, width, ("heads", "embed"), bias=bias, residual=True, rngs=rngs)
        self.query_norm = multiplied(head_norm(query_width, gain=gain), factor) if settings.qk_norm else None
        self.key_norm = head_norm(key_width) if settings.qk_norm else None

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        x = constrain(x, "batch", "length", "embed")
        source = x if context.memory is None else context.memory
        return self.merge(self.mix(self.queries(x, context), *self.keys_and_values(source, context), context))

    def queries(self, x: Hidden, context: Context) -> Heads:
        return normed_and_rotated(self.split(self.query(x)), self.query_norm, context)

    def keys_and_values(self, source: Hidden, context: Context) -> tuple[Heads, Heads]:
        key = normed_and_rotated(self.split(self.key(source)), self.key_norm, context)
        return key, self.split(self.value(source))

    def mix(self, query: Heads, key: Heads, value: Heads, context: Context) -> Heads:
        """Returns each query's blend of the values. Queries and keys have been rotated already."""
        return replace(context, rotation=None).attend(query, key, value, scale=self.settings.attention_scale)

    def split(self, projected: Float[Array, "batch length inner"]) -> Heads:
        heads = projected.reshape(*projected.shape[:2], -1, self.settings.head_width)
        return checkpoint_name(constrain(heads, "batch", "length", "heads", None), "qkv")

    def merge(self, mixed: Heads) -> Hidden:
        output = constrain(self.output(mixed.reshape(*mixed.shape[:2], -1)), "batch", "residual", "embed")
        return checkpoint_name(output, "attention_output")

    @classmethod
    def shared_modules(cls, settings: ModelSettings, *, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        """Builds what all the layers of a stack share. `context.shared` gets each one's output for the row's length."""
        return {}

    @classmethod
    def packs_examples(cls, settings: ModelSettings) -> bool:
        """Tells whether a task's examples may share a row. Each must give what it would give alone."""
        return "packing" not in cls.lacks

    @classmethod
    def check_rows(cls, settings: ModelSettings, length: int, *, packed: bool, prefix: bool) -> None:
        """Refuses rows that the pattern cannot read. It is asked before any data is."""
        cls.refuse(settings, packing=packed, prefix=prefix)

    @classmethod
    def refuse(cls, settings: ModelSettings, **demands: bool) -> None:
        for demand, reason in cls.lacks.items():
            if demands.get(demand):
                what, fix = _REFUSALS[demand]
                raise InputError(f"model.attention={settings.attention} cannot serve {what}: {reason}. {fix}")

    @classmethod
    def flops(
        cls, settings: ModelSettings, queries: int, keys: int, *, causal: bool, window: int | None
    ) -> float:
        """Counts its arithmetic for one row, with a multiply-add as 2."""
        inner, kv_inner = settings.num_heads * settings.head_width, settings.kv_heads * settings.head_width
        projections = 4 * settings.d_model * (queries * inner + keys * kv_inner)
        return projections + cls.mixing_flops(settings, queries, keys, causal=causal, window=window)

    @classmethod
    def mixing_flops(
        cls, settings: ModelSettings, queries: int, keys: int, *, causal: bool, window: int | None
    ) -> float:
        return (
            4
            * visible_pairs(queries, keys, causal=causal, window=window)
            * settings.num_heads
            * settings.head_width
        )

    @classmethod
    def activation_bytes(cls, shape: ActivationShape, *, cross: bool = False) -> ActivationBytes:
        """Returns what it keeps for the backward pass, with the norm before it."""
        if cross:
            shape = replace(shape, causal=False, biased=False, prefix=False)
        keys = shape.encoded if cross else shape.length
        return {
            "qkv": shape.inner + 2 * shape.per_key * keys,
            "attention_output": shape.residual,
            "matmul_inputs": shape.stream,
            "cheap": shape.norm,
            **cls.mixing_bytes(shape, keys),
        }

    @classmethod
    def mixing_bytes(cls, shape: ActivationShape, keys: int) -> ActivationBytes:
        settings = shape.settings
        case = Case(
            platform=shape.platform,
            dtype=settings.dtype,
            batch=1,
            heads=settings.num_heads,
            key_heads=settings.kv_heads,
            queries=shape.length,
            keys=keys,
            head_dim=settings.head_width,
            scale=1.0,
            softcap=settings.attention_softcap,
            causal=shape.causal,
            prefix=shape.prefix,
            bias="learned" if shape.biased else "none",
            dropout_rate=settings.attention_dropout_rate,
        )
        if choose(case, settings.attention_backend)[0] != "plain":
            return {"attention": shape.inner}
        return {"mixing": shape.inner + (4 + shape.number) * shape.length * keys * shape.heads}


def normed_and_rotated(heads: Heads, norm: Norm | None, context: Context) -> Heads:
    if norm is not None:  # it is as wide as one head, or as all of them
        heads = norm(heads.reshape(*heads.shape[:2], -1, norm.scale.shape[-1])).reshape(heads.shape)
    return context.rotate(heads)


def visible_pairs(queries: int, keys: int, *, causal: bool, window: int | None) -> float:
    hidden_corner = max(keys - (window or keys), 0) ** 2
    return (queries * keys - hidden_corner) / (2 if causal else 1)


def self_attention(settings: ModelSettings, *, cross: bool) -> Any:
    """Returns a layer's class of self-attention. One that must look both ways is the encoder's alone, as in LED."""
    cls = ATTENTIONS.find(settings.attention)
    return Attention if cross and "causality" in getattr(cls, "lacks", ()) else cls


def attention_patterns(settings: ModelSettings) -> list[tuple[type[Attention], ModelSettings]]:
    """Lists each kind of layer's attention, to ask what it needs. One that is no `Attention` needs nothing more."""
    found = [(ATTENTIONS.find(own.attention), own) for own in settings.layer_settings]
    return [(cls if issubclass(cls, Attention) else Attention, own) for cls, own in found]


def packs_examples(settings: ModelSettings) -> bool:
    return all(pattern.packs_examples(own) for pattern, own in attention_patterns(settings))

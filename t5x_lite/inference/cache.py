"""Decodes one token at a time, against the keys and values of those before it.

The cache only grows: after the prompt's slots, each step fills one slot for each beam. A beam that takes over
another's past copies a row of flags that say which slots it sees, and no key ever moves. The beams of a row
stand where a sequence's tokens would, so they share its prompt and its encoder's output.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from t5x_lite.inference.few_rows import next_logits
from t5x_lite.inference.stepping import Logits, Prompts, Tokens, of_beams
from t5x_lite.kernels.attention.mask import Mask
from t5x_lite.models.attention.base import Attention, View
from t5x_lite.models.blocks.base import Block
from t5x_lite.models.inputs import Inputs
from t5x_lite.models.layers import Hidden
from t5x_lite.models.positions.base import Heads
from t5x_lite.models.stacks.base import Stack
from t5x_lite.models.transformer import Transformer
from t5x_lite.parallel.sharding import constrain

Slots = Float[Array, "batch key_heads slots dim"]
Memory = tuple[Slots, Slots]  # one layer's keys and values


class Cache(NamedTuple):
    layers: list[Memory]
    seen: Bool[Array, "batch beams slots"]


def uncovered_part(model: Transformer) -> str | None:
    """What keeps a model from using the cache, if anything: a part that may mix tokens in its own way."""
    settings, stack = model.settings, model.decoder
    assert stack is not None
    if type(stack) is not Stack:
        return f"model.stack={settings.stack}"
    if type(stack.layers) is not Block:
        return f"model.block={settings.block}"
    return None if type(stack.layers.attention) is Attention else f"model.attention={settings.attention}"


class Cached:
    def __init__(self, model: Transformer, layers: Sequence[Block], prompts: Prompts) -> None:
        assert model.decoder is not None
        if prompts.source is None:  # a tuned prompt is read as the first tokens
            row, _ = model.prompted(Inputs(prompts.ids, prompts.lengths, prefix=prompts.prefix))
            assert row.lengths is not None
            prompts = replace(prompts, ids=row.ids, lengths=row.lengths, prefix=row.prefix)
        self.model, self.stack, self.prompts, self.settings = model, model.decoder, prompts, model.settings
        self.layers = [layers[index % len(layers)] for index in range(self.stack.depth)]
        self.width = 0 if prompts.source is not None else prompts.ids.shape[1]
        # Step 0 reads the prompt's last token again, so that the loop is the only place with an output layer.
        self.first_position = prompts.lengths[:, None] - 1
        steps = np.arange(prompts.room).repeat(prompts.beams)
        in_prompt = jnp.broadcast_to(jnp.arange(self.width), (len(prompts.ids), self.width))
        self.slot_positions = jnp.concatenate([in_prompt, self.first_position + steps], axis=1)
        self.bias = self.stack.positions.bias(-np.arange(self.width + prompts.room))
        self.readers = self._encoder_readers()

    def start(self) -> Cache:
        settings, (batch, slots) = self.settings, self.slot_positions.shape
        if self.width:
            padding = ((0, 0), (0, 0), (0, slots - self.width), (0, 0))
            layers = jax.tree.map(lambda filled: jnp.pad(filled, padding), self._read_prompts())
        else:
            empty = jnp.zeros((batch, settings.kv_heads, slots, settings.head_width), settings.dtype)
            layers = [(_placed(empty), _placed(empty))] * len(self.layers)
        seen = jnp.arange(slots) < self.first_position
        return Cache(layers, jnp.repeat(seen[:, None], self.prompts.beams, axis=1))

    def advance(self, state: Cache, tokens: Tokens, step: jax.Array) -> tuple[Logits, Cache]:
        assert self.model.head is not None
        beams, position = self.prompts.beams, self.first_position + step
        slot = self.width + step * beams
        seen = state.seen | (jnp.arange(state.seen.shape[2]) == slot + jnp.arange(beams)[:, None])
        ago = jnp.maximum(position - self.slot_positions, 0)
        bias = None if self.bias is None else self.bias.T[ago].swapaxes(1, 2)
        view = View(Mask(), rotate=self.stack.positions.rotation(position))
        memories: list[Memory] = []

        def attend_to_cache(index: int, x: Hidden) -> Hidden:
            attention, window = self.layers[index].attention, self.settings.window_of(index)
            keys, values = (
                jax.lax.dynamic_update_slice_in_dim(old, new, slot, axis=2)
                for old, new in zip(state.layers[index], _memory(attention, x, view), strict=True)
            )
            memories.append((keys, values))
            visible = seen if window is None else seen & (ago < window)[:, None]
            return _attend(attention, attention.queries(x, view), (keys, values), visible, bias)

        inputs = Inputs(tokens.reshape(-1, 1))
        x = self.stack.enter(self.model.embed(inputs), inputs, jnp.repeat(position, beams, axis=0), None)
        x = x.reshape(*tokens.shape, -1)
        for index, layer in enumerate(self.layers):
            layer = _with(layer, attention=lambda x, *_, index=index: attend_to_cache(index, x))
            if self.readers:
                layer.cross_attention = self.readers[index]
            x = layer(x, view, View(Mask()) if self.readers else None, None)
        return next_logits(self.model.head, self.stack.leave(x, None)), Cache(memories, seen)

    def follow(self, state: Cache, parents: Tokens) -> Cache:
        return Cache(state.layers, of_beams(state.seen, parents))

    def _read_prompts(self) -> list[Memory]:
        """The ordinary forward pass, with its kernels. Being causal, it needs no mask for the padding."""
        inputs = Inputs(self.prompts.ids, prefix=self.prompts.prefix)
        x = self.stack.enter(self.model.embed(inputs), inputs, inputs.positions(), None)
        view, memories = self.stack.view(inputs), []
        for index, layer in enumerate(self.layers):

            def record(x: Hidden, view: View, seeds: None, attention: Attention = layer.attention) -> Hidden:
                keys, values = attention.keys_and_values(x, view)
                memories.append((_by_head(keys), _by_head(values)))
                return attention.merge(attention.mix(attention.queries(x, view), keys, values, view, None))

            banded = view.banded(self.settings.window_of(index))
            x = _with(layer, attention=record)(x, banded, None, None)
        return memories

    def _encoder_readers(self) -> list[Any]:
        """Each layer's cross-attention, with its keys and values worked out once."""
        if self.prompts.source is None:
            return []
        encoded, view = self.model.encode(self.prompts.source), View(Mask())
        visible = encoded.inputs.segment_ids()[:, None] > 0

        def reader(attention: Any) -> Callable[..., Hidden]:
            memory = _memory(attention, encoded.hidden, view)
            return lambda x, *_: _attend(attention, attention.queries(x, view), memory, visible, None)

        return [reader(layer.cross_attention) for layer in self.layers]


def _with(layer: Block, *, attention: Any) -> Block:
    layer = jax.tree.map(lambda weight: weight, layer)  # a copy that this trace may change
    layer.attention = attention
    return layer


def _memory(attention: Attention, x: Hidden, view: View) -> Memory:
    keys, values = attention.keys_and_values(x, view)
    return _by_head(keys), _by_head(values)


def _by_head(heads: Heads) -> Slots:
    return _placed(heads.swapaxes(1, 2))


def _placed(slots: Slots) -> Slots:
    return constrain(slots, "batch", "heads", None, None)


def _attend(
    attention: Attention,
    queries: Float[Array, "batch beams heads dim"],
    memory: Memory,
    visible: Bool[Array, "batch #beams slots"],
    bias: Float[Array, "batch heads slots"] | None,
) -> Hidden:
    (keys, values), (batch, beams, heads, dim) = memory, queries.shape
    # Queries that share a key head become more rows of one product.
    grouped = queries.swapaxes(1, 2).reshape(batch, keys.shape[1], -1, dim)
    logits = jnp.einsum("bhqd,bhsd->bhqs", grouped, keys, preferred_element_type=jnp.float32)
    logits = logits.reshape(batch, heads, beams, -1) * attention.settings.attention_scale
    if bias is not None:
        logits += bias[:, :, None]
    weights = jax.nn.softmax(jnp.where(visible[:, None], logits, -jnp.inf)).astype(values.dtype)
    mixed = jnp.einsum("bhqs,bhsd->bhqd", weights.reshape(*grouped.shape[:3], -1), values)
    return attention.merge(mixed.reshape(batch, heads, beams, dim).swapaxes(1, 2))

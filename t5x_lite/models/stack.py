"""An encoder or a decoder: from token embeddings, through the layers, to final hidden states.

Layers are stored stacked, as one module whose variables have a leading axis. Scanning is then only a choice of how
to execute, and the optimizer runs a few large kernels.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from t5x_lite.errors import InputError
from t5x_lite.kernels.attention.mask import Mask
from t5x_lite.kernels.dropout import Seeds, branch, dropout
from t5x_lite.models.attention import Context, attention_patterns
from t5x_lite.models.auxiliary import Auxiliary, collect_auxiliary, report_again
from t5x_lite.models.block import layer_bytes, layer_flops, shaped_like
from t5x_lite.models.cost import ActivationBytes, ActivationShape
from t5x_lite.models.init import embedding_std, pass_sinusoids, starts_with_sinusoids
from t5x_lite.models.layers import Embedding, Hidden, Linear, Norm
from t5x_lite.models.params import set_mode, stack_layers, state_variables
from t5x_lite.models.parts import BLOCKS, POSITIONS, build_module, takes
from t5x_lite.models.positions import PositionIds
from t5x_lite.models.settings import ModelSettings
from t5x_lite.parallel.pipeline import run_pipeline, stages_for
from t5x_lite.parallel.sharding import constrain

# The named activations that each `model.remat` policy keeps for the backward pass.
REMAT_POLICIES = {
    "matmuls": ("qkv", "attention", "attention_output", "mlp"),
    "attention": ("qkv", "attention"),
    "qkv": ("qkv",),
    "full": (),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    """What one stack reads: token ids, and how its rows are padded or packed.

    With neither `lengths` nor `segments`, each row is one whole sequence, and kernels skip masking.
    """

    ids: Int[Array, "batch length"]
    lengths: Int[Array, "batch"] | None = None  # tokens before the padding
    segments: Int[Array, "batch length"] | None = None  # packed documents: 1, 1, 2, 2, 2, then 0 for padding
    types: Int[Array, "batch length"] | None = None  # BERT's first or second sentence
    prefix: Int[Array, "batch"] | None = None  # in a decoder, the leading tokens that see each other
    embeddings: Hidden | None = None  # these take the place of the ids' vectors
    used: Int[Array, "batch"] | None = (
        None  # like `lengths`, where a causal mask hides the padding. Encoders ignore it.
    )

    @property
    def is_packed(self) -> bool:
        return self.segments is not None

    @property
    def is_whole(self) -> bool:
        return self.segments is None and self.lengths is None

    def segment_ids(self) -> Int[Array, "batch length"]:
        if self.segments is not None:
            return self.segments
        if self.lengths is None:
            return jnp.ones_like(self.ids)
        return (jnp.arange(self.ids.shape[1]) < self.lengths[:, None]).astype(jnp.int32)

    def is_token(self) -> Bool[Array, "batch length"]:
        is_used = self.used is None or jnp.arange(self.ids.shape[1]) < self.used[:, None]
        return (self.segment_ids() > 0) & is_used

    def positions(self) -> Int[Array, "#batch length"]:
        """Returns each token's place in its own document."""
        index = jnp.arange(self.ids.shape[1])[None]
        if self.segments is None:
            return index
        starts = self.segments != jnp.roll(self.segments, 1, axis=1)
        return index - jax.lax.cummax(jnp.where(starts, index, 0), axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EncoderOutput:
    """An encoder's output, with the inputs that say which of it is padding or another document's."""

    hidden: Hidden
    inputs: Inputs


Insertions = Mapping[int, Callable[[Hidden], Hidden]]  # by layer, a function of the residual stream


class Stack(nnx.Module):
    """An encoder or a decoder: its positions, its layers and its final norm."""

    def __init__(
        self, settings: ModelSettings, depth: int, *, causal: bool, cross: bool = False, rngs: nnx.Rngs
    ) -> None:
        self.settings, self.depth, self.causal, self.has_cross_attention = settings, depth, causal, cross
        narrow, width, types = settings.embedding_width, settings.d_model, settings.token_types
        self.positions = build_module(POSITIONS.find(settings.positions), settings, rngs, causal=causal)
        self.token_types = Embedding(types, narrow, std=embedding_std(settings), rngs=rngs) if types else None
        self.embedding_norm = Norm(settings, narrow, rngs=rngs) if settings.embedding_norm else None
        self.embedding_projection = (
            None
            if settings.embedding_dim is None
            else Linear(settings, narrow, width, (None, "embed"), bias=True, rngs=rngs)
        )
        if self.embedding_projection is not None and starts_with_sinusoids(settings):
            pass_sinusoids(self.embedding_projection.kernel)
        shared: dict[str, nnx.Module] = {}
        for pattern, own in attention_patterns(settings):
            shared |= pattern.shared_modules(own, rngs=rngs)
        self.shared_names = tuple(shared)
        for name, module in shared.items():
            setattr(self, name, module)

        self.cycle = tuple(settings.layer_groups(min(len(settings.layer_cycle), depth)))
        kinds = [settings.of_layer(self.cycle.index(group)) for group in range(max(self.cycle) + 1)]
        self.layers, *others = (self._stacked(own, group, rngs) for group, own in enumerate(kinds))
        self.other_layers = nnx.List(others)
        self.final_norm = None if settings.norm_place == "post" else Norm(settings, width, rngs=rngs)

    def __call__(
        self, x: Hidden, inputs: Inputs, seeds: Seeds | None, encoded: EncoderOutput | None = None
    ) -> Hidden:
        x = self.enter(x, inputs, inputs.positions(), seeds)
        return self.leave(self.transform(x, inputs, seeds, encoded), seeds)

    def interleaved(
        self,
        x: Hidden,
        inputs: Inputs,
        seeds: Seeds | None,
        *,
        before_layer: Insertions | None = None,
        after_attention: Insertions | None = None,
    ) -> Hidden:
        """Runs the stack with sublayers of your own in it, before some layers or after their self-attention.

        The layers are unrolled, and not pipelined. `model.remat` covers only the second kind of insertion.
        """
        settings, is_plain = self.settings, type(self).transform is Stack.transform
        blocks = {own.block for own in settings.layer_settings} if after_attention else set()
        if not is_plain or blocks - {"plain"} or settings.prompt_tokens:
            raise InputError(
                "This objective puts sublayers of its own into the model, so it needs model.stack=plain, "
                "model.block=plain and no model.prompt_tokens."
            )
        x, inserted = (
            self.enter(x, inputs, inputs.positions(), seeds),
            (before_layer or {}, after_attention or {}),
        )
        return self.leave(
            self._run_layers(range(self.depth), x, inputs, seeds, None, inserted=inserted), seeds
        )

    def transform(
        self, x: Hidden, inputs: Inputs, seeds: Seeds | None, encoded: EncoderOutput | None
    ) -> Hidden:
        """Runs all the layers."""
        return self.run(range(self.depth), x, inputs, seeds, encoded)

    def run(
        self, layers: range, x: Hidden, inputs: Inputs, seeds: Seeds | None, encoded: EncoderOutput | None
    ) -> Hidden:
        """Runs some consecutive layers. In training, it keeps what they change in their own state."""
        stages = stages_for(len(x))
        is_whole = layers == range(self.depth) and not self.settings.share_layers
        if stages > 1 and is_whole and self.depth % (stages * self.settings.layer_period) == 0:
            return self._run_in_stages(stages, x, inputs, seeds, encoded)
        return self._run_layers(layers, x, inputs, seeds, encoded)

    def _run_in_stages(
        self, stages: int, x: Hidden, inputs: Inputs, seeds: Seeds | None, encoded: EncoderOutput | None
    ) -> Hidden:
        depth = self.depth // stages

        def stage(
            stack: Stack, state: list[Any], rows: Any, number: jax.Array
        ) -> tuple[Any, list[Any], Auxiliary]:
            stack = jax.tree.map(lambda array: array, stack)  # Flax lets a trace change only its own copy
            own = state_variables(stack.groups)
            for variable, value in zip(own, state, strict=True):
                variable.set_value(value)
            with collect_auxiliary() as reported:
                x = stack._run_layers(range(depth), *rows, first=number * depth)
            return (x, *rows[1:]), [variable[...] for variable in own], reported

        is_split = jax.tree.map_with_path(lambda path, _: path[0].name in ("layers", "other_layers"), self)
        variables, rows = state_variables(self.groups), (x, replace(inputs, embeddings=None), seeds, encoded)
        (x, *_), state, reports = run_pipeline(stage, self, is_split, [each[...] for each in variables], rows)
        reports = jax.tree.map(
            lambda x: constrain(x, *[None] * x.ndim),
            jax.vmap(Auxiliary.over_microbatches, axis_size=stages)(reports),
        )
        for variable, value in zip(variables, state, strict=True) if seeds is not None else ():
            variable.set_value(value)
        for reported in unstack(reports, stages):
            report_again(reported, inputs.is_token())
        return x

    def _run_layers(
        self,
        layers: range,
        x: Hidden,
        inputs: Inputs,
        seeds: Seeds | None,
        encoded: EncoderOutput | None,
        first: int | jax.Array = 0,
        inserted: tuple[Insertions, Insertions] = ({}, {}),
    ) -> Hidden:
        """In a pipeline, it holds only one stage's layers, and `first` counts those of the stages before."""
        settings, context = self.settings, replace(self.context(inputs, encoded), seeds=seeds)
        # Layers differ with a period, so a scan runs over whole periods, and the rest are unrolled.
        period, (before_layer, after_attention) = settings.layer_period, inserted
        scanned = layers[
            : len(layers) // period * period if settings.scan_layers and not any(inserted) else 0
        ]
        shared = unstack(self.layers, 1)[0] if settings.share_layers else None
        # Casting whole stacks first halves what FSDP gathers, and the gradients that are stacked back.
        groups = [None if shared else cast_matrices(group, x.dtype) for group in self.groups]

        def apply(layer: Any, x: Hidden, index: jax.Array, like: int) -> tuple[Hidden, Any]:
            window = settings.window_of(like, causal=self.causal)
            own = context.for_layer(first + index, window).branch(2 + first + index)
            x = before_layer[like](x) if like in before_layer else x
            own = replace(own, after_attention=after_attention.get(like))
            return apply_layer(shared or layer, x, own, settings.remat)

        def apply_period(x: Hidden, step: tuple[list[Any], jax.Array]) -> tuple[Hidden, list[Any]]:
            outputs = []
            for place, layer in enumerate(step[0]):
                with jax.named_scope("layer"):
                    x, output = apply(layer, x, step[1] + place, layers.start + place)
                outputs.append(output)
            return x, outputs

        outputs: dict[int, Any] = {}
        if scanned:
            places = [scanned[place::period] for place in range(period)]
            stacked = [self._sliced(groups, each) for each in places]
            x, by_place = jax.lax.scan(
                apply_period, x, (stacked, jnp.arange(scanned.start, scanned.stop, period))
            )
            for numbers, output in zip(places, by_place, strict=True):
                outputs |= zip(numbers, unstack(output, len(numbers)), strict=True)
        for index, layer in self._separate(groups, layers[len(scanned) :]).items():
            with jax.named_scope(f"layer_{index}"):
                x, outputs[index] = apply(layer, x, jnp.asarray(index), index)

        assert context.is_token is not None
        for index, (reported, state) in sorted(outputs.items()):
            report_again(reported, context.is_token)
            if state and seeds is not None:
                group, row = self.place_of(index)
                for variable, value in zip(state_variables(self.groups[group]), state, strict=True):
                    variable.set_value(jnp.asarray(variable[...]).at[row].set(value))
        return x

    def context(self, inputs: Inputs, encoded: EncoderOutput | None = None) -> Context:
        """Builds the mask and the position information, once for all the layers."""
        length, positions = inputs.ids.shape[1], inputs.positions()
        common = Context(
            Mask(),
            softcap=self.settings.attention_softcap,
            dropout_rate=self.settings.attention_dropout_rate,
            backend=self.settings.attention_backend,
        )
        return replace(
            common,
            mask=replace(_mask(inputs, inputs), causal=self.causal, prefix=inputs.prefix),
            positions=positions,
            is_token=(inputs if self.causal else replace(inputs, used=None)).is_token(),
            rotation=self.positions.rotation(positions),
            local_rotation=self.positions.local_rotation(positions),
            bias=self.positions.bias(np.arange(1 - length, length)),
            learned_bias=self.positions.learned_bias,
            shared={name: getattr(self, name)(length) for name in self.shared_names},
            cross=None
            if encoded is None
            else replace(common, mask=_mask(inputs, encoded.inputs), memory=encoded.hidden),
        )

    def leave(self, x: Hidden, seeds: Seeds | None) -> Hidden:
        if self.final_norm is not None:
            x = self.final_norm(x)
        return dropout(x, self.settings.dropout, branch(seeds, 1)) if self.settings.output_dropout else x

    def enter(self, x: Hidden, inputs: Inputs, positions: PositionIds, seeds: Seeds | None) -> Hidden:
        """Turns token embeddings into the first layer's input."""
        x = self.positions.embed(x, positions)
        if self.token_types is not None:
            types = inputs.types
            if types is None or self.settings.token_types == 1:
                types = jnp.zeros((1, 1), jnp.int32)
            x = x + self.token_types(types, x.dtype)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x)
        x = dropout(x, self.settings.dropout, branch(seeds, 0))
        if self.embedding_projection is not None:
            x = self.embedding_projection(x)
        return constrain(x, "batch", "residual", "embed")

    @property
    def groups(self) -> list[Any]:
        return [self.layers, *self.other_layers]

    def place_of(self, layer: int) -> tuple[int, int]:
        """Returns a layer's group, and its index along that group's leading axis."""
        cycles, place = divmod(0 if self.settings.share_layers else layer, len(self.cycle))
        group = self.cycle[place]
        return group, cycles * self.cycle.count(group) + self.cycle[:place].count(group)

    def separate_layers(self, dtype: DTypeLike) -> list[Any]:
        """Returns each layer as a module of its own, or only the first if all share their weights."""
        groups = [cast_matrices(group, dtype) for group in self.groups]
        return list(self._separate(groups, range(1 if self.settings.share_layers else self.depth)).values())

    def _stacked(self, settings: ModelSettings, group: int, rngs: nnx.Rngs) -> Any:
        block, cross = BLOCKS.find(settings.block), self.has_cross_attention
        if cross and not takes(block.__init__, "cross"):
            raise InputError(
                f"model.block={settings.block} cannot serve an encoder-decoder: its constructor takes no `cross`."
            )
        count = sum(
            self.place_of(layer)[0] == group for layer in range(1 if settings.share_layers else self.depth)
        )
        layers = stack_layers(
            lambda rngs: build_module(block, settings, rngs, cross=cross), count, rngs, settings.widening
        )
        if settings.share_layers and state_variables(layers):
            raise InputError("model.share_layers cannot serve layers that update state of their own.")
        return layers

    def _sliced(self, groups: list[Any], layers: range | list[int]) -> Any:
        """Returns evenly spaced layers of one group, still stacked."""
        (group, first), (_, last) = self.place_of(layers[0]), self.place_of(layers[-1])
        step = (last - first) // max(len(layers) - 1, 1) or 1
        return jax.tree.map(itemgetter(slice(first, last + 1, step)), groups[group])

    def _separate(self, groups: list[Any], layers: range) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for group in range(len(groups)):
            if own := [layer for layer in layers if self.place_of(layer)[0] == group]:
                found |= zip(own, unstack(self._sliced(groups, own), len(own)), strict=True)
        return dict(sorted(found.items()))

    @classmethod
    def lengths(cls, settings: ModelSettings, depth: int, length: int) -> list[int]:
        """Returns the length of the sequence that each layer runs on."""
        return [length] * depth

    @classmethod
    def flops(
        cls, settings: ModelSettings, depth: int, length: int, *, causal: bool, encoded: int = 0
    ) -> float:
        """Counts its arithmetic for one row."""
        of_layer = functools.cache(layer_flops)  # a part that states no cost is traced
        return 2 * length * (settings.embedding_dim or 0) * settings.d_model + sum(
            of_layer(
                settings.of_layer(layer),
                own,
                causal=causal,
                window=settings.window_of(layer, causal=causal),
                encoded=encoded,
            )
            for layer, own in enumerate(cls.lengths(settings, depth, length))
        )

    @classmethod
    def activation_bytes(cls, shape: ActivationShape, depth: int) -> list[ActivationBytes]:
        """Returns what each layer keeps for the backward pass."""
        cycle, lengths = shape.settings.layer_settings, cls.lengths(shape.settings, depth, shape.length)

        @functools.cache
        def of_layer(place: int, length: int) -> ActivationBytes:
            return layer_bytes(replace(shape, settings=cycle[place], length=length))

        return [of_layer(layer % len(cycle), length) for layer, length in enumerate(lengths)]


def apply_layer(
    layer: Any, x: Hidden, context: Context, remat: str = "none"
) -> tuple[Hidden, tuple[Auxiliary, list[Any]]]:
    """Runs one layer. Returns its output, with what it reported and the new values of its own state."""

    def run(layer: Any, x: Hidden) -> tuple[Hidden, tuple[Auxiliary, list[Any]]]:
        layer = jax.tree.map(lambda array: array, layer)  # Flax lets a trace change only its own copy
        set_mode(layer, branch(context.seeds, -3))
        state = state_variables(layer)
        with collect_auxiliary() as reported:
            output = shaped_like(x, layer(x, context), "model.block")
        return output, (reported, [variable[...] for variable in state])

    if remat == "none":
        return run(layer, x)
    policy = jax.checkpoint_policies.save_only_these_names(*REMAT_POLICIES[remat])
    # A scan could do without the barrier of `prevent_cse`, but then a TPU holds more of a layer at once.
    return jax.checkpoint(run, policy=policy, prevent_cse=True)(layer, x)


def cast_matrices(layers: Any, dtype: DTypeLike) -> Any:
    """Returns stacked layers with their matrices in `dtype`, but for any whose metadata has `float32=True`."""

    def cast(leaf: Any) -> Any:
        known = leaf.get_metadata() if isinstance(leaf, nnx.Variable) else {}
        if known.get("kind") != "matrix" or known.get("float32"):
            return leaf
        return jax.tree.map(lambda array: array.astype(dtype) if array.dtype == jnp.float32 else array, leaf)

    return jax.tree.map(cast, layers, is_leaf=lambda node: isinstance(node, nnx.Variable))


def unstack(layers: Any, count: int) -> list[Any]:
    """Splits a pytree along its leading axis. The gradient is one concatenation, where indexing sums padded arrays."""
    leaves, structure = jax.tree.flatten(layers)
    is_key = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves]
    pieces = [list(leaf) if key else jnp.unstack(leaf) for leaf, key in zip(leaves, is_key, strict=True)]
    return [jax.tree.unflatten(structure, [piece[index] for piece in pieces]) for index in range(count)]


def _mask(queries: Inputs, keys: Inputs) -> Mask:
    if queries.is_whole and keys.is_whole:
        return Mask()
    return Mask(queries.segment_ids(), keys.segment_ids(), packed=queries.is_packed or keys.is_packed)

"""Estimates the memory that a training step needs on each device, without compiling it."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from t5x_lite.kernels.vocabulary_loss import CHUNK_LOGITS
from t5x_lite.models.load import bytes_per_number
from t5x_lite.models.stacks.base import Stack
from t5x_lite.models.transformer import Transformer
from t5x_lite.models.weights import Weight
from t5x_lite.objectives.example import first_stack_length
from t5x_lite.parallel.sharding import shard_size
from t5x_lite.scaling.activations import StackLoad
from t5x_lite.scaling.arrangement import Arrangement
from t5x_lite.scaling.cost import Outline
from t5x_lite.training.optimizers.update import initial_slots
from t5x_lite.training.program import for_platform
from t5x_lite.training.state import is_trained, slot_axes


class Memory(NamedTuple):
    """Bytes on one device, at the moment when it holds the most."""

    weights: int  # the shards as they are stored, their 16-bit copy, and the layer that FSDP has gathered
    optimizer: int
    gradients: int
    activations: int  # the loss's logits too

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True)
class _Shards:
    """The numbers that one device holds on some mesh."""

    weight_bytes: int
    trained: int
    stacked: int  # the layers' weights, less those that are quantized
    trained_stacked: int
    trained_layer: int  # of `whole_layer`
    trained_table: int  # of `output_table`
    slot_bytes: int
    whole_stacks: int  # the same, once gathered over `fsdp`
    whole_layer: int  # the largest layer, gathered
    expanded: int  # the largest layer's quantized matrices, while they are in use
    output_rows: int
    output_table: int


class MemoryModel:
    def __init__(self, outline: Outline, platform: str) -> None:
        self._outline, self._platform = outline, platform
        self._model = for_platform(outline.model, platform)
        experiment = outline.experiment
        weights = outline.networks.weights
        self._trained = [
            weights[name] for name in weights if is_trained(name, weights[name], experiment.objective)
        ]
        self._slots = {
            weight: jax.eval_shape(
                functools.partial(initial_slots, experiment.optimizer, weight),
                jax.ShapeDtypeStruct(weight.shape, np.float32),
            ).values()
            for weight in self._trained
        }
        stacks = [
            (name, stack)
            for name, network in outline.modules.items()
            if isinstance(network, Transformer)
            for stack in (network.encoder, network.decoder)
            if stack is not None
        ]
        self._stacks = [stack for _, stack in stacks]
        self._loads = [self._load(stack) for stack in self._stacks]
        self._kept = [
            self._load(stack) for name, stack in stacks if experiment.objective.is_differentiated(name)
        ]
        self._shards = functools.cache(self._count_shards)

    def estimate(self, arrangement: Arrangement) -> Memory:
        shards = self._shards(arrangement.fsdp, arrangement.tensor)
        number, scans = bytes_per_number(self._model), self._model.scan_layers
        rows = arrangement.rows(self._outline.experiment.train.batch_size)
        split = arrangement.tensor, self._platform

        weights = shards.weight_bytes
        copies = number * shards.stacked if number < 4 else 0
        summed = 4 * shards.trained if arrangement.microbatches > 1 else 0
        gradients = number * shards.trained_stacked + 4 * (shards.trained - shards.trained_stacked)
        # A loop fills its stack of gradients as it goes. Unrolled, they take the room that activations leave.
        early = summed + (number * shards.trained_stacked if scans else 0)
        kept = rows * sum(load.depth * load.kept(arrangement.remat, *split) for load in self._kept)
        working = rows * max((load.working(*split) for load in self._loads), default=0)
        if arrangement.remat == "none" and not scans:
            working /= 2  # only the gradients of what is kept anyway
        layer = number * shards.whole_layer if arrangement.fsdp > 1 else 0
        layer_gradient = number * shards.trained_layer if arrangement.fsdp > 1 else 0
        if layer and arrangement.remat == "none" and not scans:
            copies = number * shards.whole_stacks  # nothing makes the compiler gather a layer again

        in_loss = weights + copies + number * shards.output_table, early + 4 * shards.trained_table
        moments = [
            (*in_loss, kept + self._logit_bytes(rows, shards)),
            (weights + copies + max(layer, number * shards.expanded), early + layer_gradient, kept + working),
            (weights, summed + gradients, 0),
        ]
        held, graded, active = max(moments, key=sum)
        return Memory(held, shards.slot_bytes, graded, round(active))

    def _logit_bytes(self, rows: int, shards: _Shards) -> float:
        shapes = self._outline.shapes
        tokens = rows * shapes["targets"].size if "targets" in shapes else 0
        logits, chunks = tokens * shards.output_rows, self._model.loss_chunks
        at_once = logits / chunks if chunks else min(logits, CHUNK_LOGITS[self._platform])
        number = bytes_per_number(self._model)
        return (4 + number) * (at_once + tokens * self._model.d_model)

    def _load(self, stack: Stack) -> StackLoad:
        shapes, settings = self._outline.shapes, stack.settings
        length, crosses = first_stack_length(settings, shapes), stack.layers.cross_attention is not None
        return StackLoad(
            replace(settings, dtype=self._model.dtype, scan_layers=self._model.scan_layers),
            stack.depth,
            stack.causal,
            length=shapes.get("decoder_inputs", shapes["inputs"]).size if crosses else length,
            memory_length=length if crosses else 0,
            biased=settings.positions in ("relative", "alibi"),
            prefix="prefix" in shapes,
        )

    def _count_shards(self, fsdp: int, tensor: int) -> _Shards:
        sizes = {"data": 1, "fsdp": fsdp, "tensor": tensor}

        def held(weights: Iterable[Weight], fsdp: int = fsdp) -> int:
            return sum(shard_size(weight.axes, weight.shape, sizes | {"fsdp": fsdp}) for weight in weights)

        weights, tables = self._outline.networks.weights.values(), self._outline.output_tables()
        stacks = [jax.tree.leaves(stack.layers) for stack in self._stacks]
        trained = {weight.whole or weight for weight in self._trained}
        layers = [[part for whole in stack for part in whole.parts("").values()] for stack in stacks]
        trained_layers = [[part for part in stack if (part.whole or part) in trained] for stack in layers]
        plain_layers = [[part for part in stack if not (part.whole or part).bits] for stack in layers]

        def largest_layer(stacks: list[list[Weight]]) -> int:
            return max((held(stack, fsdp=1) // stack[0].shape[0] for stack in stacks if stack), default=0)

        return _Shards(
            weight_bytes=sum(np.dtype(weight.dtype).itemsize * held([weight]) for weight in weights),
            trained=held(self._trained),
            stacked=sum(map(held, plain_layers)),
            trained_stacked=sum(map(held, trained_layers)),
            trained_layer=largest_layer(trained_layers),
            trained_table=sum(table.size for table in tables if table in trained) // tensor,
            slot_bytes=sum(
                slot.dtype.itemsize * shard_size(slot_axes(slot.shape, weight), slot.shape, sizes)
                for weight, slots in self._slots.items()
                for slot in slots
            ),
            whole_stacks=sum(held(stack, fsdp=1) for stack in plain_layers),
            whole_layer=largest_layer(plain_layers),
            expanded=largest_layer([[whole for whole in stack if whole.bits] for stack in stacks]),
            output_rows=sum(table.shape[0] for table in tables) // tensor,
            output_table=sum(table.size for table in tables) // tensor,
        )

"""Networks as pure functions of a flat dictionary of arrays.

Modules are built holding a `Weight` wherever an array belongs, so building allocates nothing. The arrays
live outside, under names like `model.decoder.layers.mlp.up.kernel`, which is also how checkpoints hold them.
"""

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from t5x_lite.models.compact import assembled, compacted, whole_name
from t5x_lite.parallel.sharding import named_sharding

Arrays = dict[str, jax.Array]
ModuleT = TypeVar("ModuleT", bound=nnx.Module)


@dataclass(frozen=True, eq=False)
class Weight:
    """Describes an array. One `Weight` placed in two modules is one shared array."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    kind: Literal["matrix", "embedding", "vector"]  # optimizers treat each kind in its own way
    std: float = 0.0
    mean: float | np.ndarray = 0.0
    # For µP: how many times the base model's its fan-in is, and the factor that is folded into it.
    widening: float = 1.0
    multiplier: float = 1.0
    drawn_as: str | None = None  # stands for the name in `draw`, so that two weights can start equal
    frozen: bool = False
    bits: int | None = None  # with this or `rank`, it is stored in parts: see `models.compact`
    rank: int | None = None
    whole: "Weight | None" = None  # of such a part
    dtype: DTypeLike = np.float32

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parameters(self) -> int:
        """Factors count as what they hold, and quantized numbers as any others."""
        return math.prod(self.shape[:-2]) * self.rank * sum(self.shape[-2:]) if self.rank else self.size

    @property
    def is_stacked(self) -> bool:
        return self.axes[0] == "layers"

    def sharding(self, mesh: Mesh) -> NamedSharding:
        return named_sharding(self.axes, self.shape, mesh)

    def parts(self, name: str) -> dict[str, "Weight"]:
        """The arrays that hold it. Quantized ones cannot be trained."""
        if not (self.bits or self.rank):
            return {name: self}
        parts = jax.eval_shape(self._compacted, jax.ShapeDtypeStruct(self.shape, np.float32))
        common = replace(self, frozen=self.frozen or bool(self.bits), bits=None, rank=None, whole=self)
        return {name + end: replace(common, shape=p.shape, dtype=p.dtype) for end, p in parts.items()}

    def split(self, name: str, array: jax.Array, mesh: Mesh) -> Arrays:
        """From its values in float32 to those arrays."""
        if not (self.bits or self.rank):
            return {name: array}
        shardings = {end: part.sharding(mesh) for end, part in self.parts("").items()}
        parts = jax.jit(self._compacted, out_shardings=shardings)(array)
        # The wait frees `array` before the next one is made, so the model is never whole in float32.
        return {name + end: part for end, part in jax.block_until_ready(parts).items()}

    def _compacted(self, array: jax.Array) -> Arrays:
        return compacted(array, self.bits, self.rank)

    def draw(self, seed: int, name: str, sharding: NamedSharding | None = None) -> jax.Array:
        """Initial values. They depend on the name, so no other part of the network can move them."""
        if self.std == 0:
            values = np.full(self.shape, self.mean, np.float32)
            if sharding is None:
                return jax.device_put(values)
            return jax.make_array_from_callback(self.shape, sharding, values.__getitem__)
        key_data = np.array([seed, zlib.crc32((self.drawn_as or name).encode())], np.uint32)
        return _normal(self.shape, sharding)(key_data, self.mean, self.std)


def parameter(weight: Weight) -> Any:
    """Read a parameter's array as `self.kernel[...]`."""
    return nnx.Param(weight)


def stacked(module: ModuleT, count: int) -> ModuleT:
    """`count` copies of a module, held as one whose weights have a leading `layers` axis."""
    return jax.tree.map(lambda w: replace(w, shape=(count, *w.shape), axes=("layers", *w.axes)), module)


class Networks:
    """Named modules. A weight that several of them share is named after the first."""

    def __init__(self, modules: Mapping[str, nnx.Module]) -> None:
        self._modules = dict(modules)
        self._names: dict[Weight, str] = {}
        for network, module in modules.items():
            for path, weight in jax.tree.leaves_with_path(module):
                inner = jax.tree_util.keystr(path[:-1], simple=True, separator=".")
                self._names.setdefault(weight, f"{network}.{inner}")
        self.wholes = {name: weight for weight, name in self._names.items()}
        # One for each array, so a weight that is stored in parts has several.
        self.weights = dict(part for name, whole in self.wholes.items() for part in whole.parts(name).items())

    def bind(self, arrays: Mapping[str, jax.Array]) -> dict[str, Any]:
        """The modules, ready to call."""
        return jax.tree.map(lambda weight: assembled(self._names[weight], arrays), self._modules)

    def count(self, prefix: str = "") -> int:
        return sum(weight.parameters for name, weight in self.wholes.items() if name.startswith(prefix))


def wholes_of(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    return {whole_name(name): weight.whole or weight for name, weight in weights.items()}


def initialize(weights: Mapping[str, Weight], seed: int, mesh: Mesh) -> Arrays:
    """Fresh arrays, each created straight onto its shards."""
    arrays: Arrays = {}
    for name, weight in wholes_of(weights).items():
        arrays |= weight.split(name, weight.draw(seed, name, weight.sharding(mesh)), mesh)
    return arrays


@functools.cache
def _normal(shape: tuple[int, ...], sharding: NamedSharding | None) -> Callable[..., jax.Array]:
    """Compiled once for all the weights of a shape."""

    def draw(key_data: jax.Array, mean: float, std: float) -> jax.Array:
        return mean + std * jax.random.normal(jax.random.wrap_key_data(key_data, impl="threefry2x32"), shape)

    return jax.jit(draw, out_shardings=sharding)

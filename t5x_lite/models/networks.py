"""Joins a run's modules to the flat dictionary of arrays that is trained and stored.

The modules are built under `nnx.eval_shape`, so a model of any size allocates nothing. Each array goes by a dotted
name, such as `model.decoder.layers.mlp.up.kernel`, which is also how checkpoints hold it.
"""

import functools
import itertools
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from t5x_lite.errors import InputError, suggest
from t5x_lite.models.params import Axes, Kind, Normal, complete_metadata, is_state, shapes_only
from t5x_lite.models.quantization import from_parts, named_parts, to_parts, whole_name
from t5x_lite.parallel.sharding import named_sharding

Arrays = dict[str, jax.Array]

HELPER = "training_"  # begins the name of a network that only serves training, which a MODEL leaves out

_DRAWN_ON_THE_HOST = 2**19  # numbers


@dataclass(frozen=True, eq=False)
class Weight:
    """Describes a variable, for sharding, optimizers and checkpoints."""

    name: str
    shape: tuple[int, ...]
    axes: Axes
    kind: Kind
    dtype: DTypeLike = np.float32
    start: Normal | None = None  # without it, the initial values come from `constructor`
    constructor: Callable[[jax.Array], Arrays] | None = field(default=None, repr=False)
    # For µP: how many times the base model's its fan-in is, and the factor that is folded into it.
    widening: float = 1.0
    multiplier: float = 1.0
    active_share: float = 1.0  # of its numbers, those that one token uses
    frozen: bool = False
    is_state: bool = False  # its module updates it, and no optimizer does
    bits: int | None = None  # with this or `rank`, it is stored in parts: see `models.quantization`
    rank: int | None = None
    whole: "Weight | None" = None  # of such a part

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parameters(self) -> int:
        """Counts factors as what they hold, quantized numbers as any others, and state as nothing."""
        if self.rank:
            return math.prod(self.shape[:-2]) * self.rank * sum(self.shape[-2:])
        return 0 if self.is_state else self.size

    @property
    def active_parameters(self) -> int:
        return round(self.parameters * self.active_share)

    @property
    def copies(self) -> Axes:
        """Returns the leading axes along which it holds separate weights: `layers`, `experts` or both."""
        return tuple(itertools.takewhile(("layers", "experts").__contains__, self.axes))

    @property
    def is_stacked(self) -> bool:
        return self.axes[:1] == ("layers",)

    def sharding(self, mesh: Mesh) -> NamedSharding:
        return named_sharding(self.axes, self.shape, mesh)

    @functools.cached_property
    def parts(self) -> dict[str, "Weight"]:
        """Describes the arrays that hold it, by name."""
        if not (self.bits or self.rank):
            return {self.name: self}
        parts = jax.eval_shape(self._to_parts, jax.ShapeDtypeStruct(self.shape, np.float32))
        common = replace(self, bits=None, rank=None, whole=self)
        return {name: replace(common, name=name, shape=p.shape, dtype=p.dtype) for name, p in parts.items()}

    def split(self, array: jax.Array, mesh: Mesh) -> Arrays:
        """Turns its values in float32 into those arrays."""
        if not (self.bits or self.rank):
            return {self.name: array}
        shardings = {name: part.sharding(mesh) for name, part in self.parts.items()}
        # The wait frees `array` before the next one is made, so the model is never whole in float32.
        return jax.block_until_ready(jax.jit(self._to_parts, out_shardings=shardings)(array))

    def _to_parts(self, array: jax.Array) -> Arrays:
        return named_parts(self.name, to_parts(array, self.bits, self.rank))

    def draw(self, seed: int, sharding: NamedSharding | None = None) -> jax.Array:
        """Draws its initial values, which depend on nothing but the seed and its name."""
        assert self.start is not None
        mean = (
            np.array(self.start.mean, np.float32) if isinstance(self.start.mean, tuple) else self.start.mean
        )
        if self.start.std == 0:
            values = np.full(self.shape, mean, np.float32)
            if sharding is None:
                return jax.device_put(values)
            return jax.make_array_from_callback(self.shape, sharding, values.__getitem__)
        key_data = np.array([seed, zlib.crc32((self.start.drawn_as or self.name).encode())], np.uint32)
        shares_a_draw = self.size <= _DRAWN_ON_THE_HOST and np.ndim(mean) == 0
        if sharding is None or not shares_a_draw or not jax.threefry_partitionable.value:
            return _normal(self.shape, sharding)(key_data, mean, self.start.std)
        # A number depends only on its flat index, so one compiled draw serves all the small weights.
        flat = np.asarray(_normal((_DRAWN_ON_THE_HOST,), None)(key_data, mean, self.start.std))
        values = flat[: self.size].reshape(self.shape)
        return jax.make_array_from_callback(self.shape, sharding, lambda index: values[index].copy())


class Networks:
    """Holds the structure of some named modules. A variable that several share is named after the first."""

    def __init__(self, build: Callable[[nnx.Rngs], Mapping[str, nnx.Module]]) -> None:
        self._build = build
        self._names: list[str] = []
        with shapes_only():
            abstract = nnx.eval_shape(lambda: self._built(nnx.Rngs(0)))
        self.modules: dict[str, Any] = dict(
            zip(self._names, abstract, strict=True)
        )  # shapes in place of arrays
        self._graphdef, state = nnx.split(abstract)
        self._leaves = dict(nnx.to_flat_state(state))
        self.wholes = {
            self._name(path): self._describe(self._name(path), leaf)
            for path, leaf in self._leaves.items()
            if not isinstance(leaf, nnx.RngState)
        }
        # One for each array, so a weight that is stored in parts has several.
        self.weights = {name: part for whole in self.wholes.values() for name, part in whole.parts.items()}

    def bind(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the modules with `arrays` in their variables, ready to call."""

        def filled(path: tuple[Any, ...], leaf: Any) -> Any:
            if isinstance(leaf, nnx.RngKey):  # `set_mode` gives it the step's own
                value = jax.random.split(jax.random.key(0), math.prod(leaf.shape)).reshape(leaf.shape)
            elif isinstance(leaf, nnx.RngState):
                value = jnp.zeros(leaf.shape, leaf.dtype)
            else:
                value = from_parts(self._name(path), arrays)
            return leaf.replace(value) if isinstance(leaf, nnx.Variable) else value

        state = nnx.from_flat_state({path: filled(path, leaf) for path, leaf in self._leaves.items()})
        return dict(zip(self._names, nnx.merge(self._graphdef, state), strict=True))

    def without(self, prefix: str) -> "Networks":
        """Returns the networks whose names do not begin with `prefix`."""
        if not any(name.startswith(prefix) for name in self._names):
            return self
        return Networks(
            lambda rngs: {
                name: each for name, each in self._build(rngs).items() if not name.startswith(prefix)
            }
        )

    def state_of(self, modules: Mapping[str, Any]) -> Arrays:
        """Reads the variables that bound modules update by themselves."""
        if not any(weight.is_state for weight in self.weights.values()):
            return {}
        arrays = self._arrays([modules[name] for name in self._names])
        return {name: arrays[name] for name, weight in self.weights.items() if weight.is_state}

    def count(self, prefix: str = "") -> int:
        return sum(weight.parameters for name, weight in self.wholes.items() if name.startswith(prefix))

    def _built(self, rngs: nnx.Rngs) -> list[nnx.Module]:
        modules = self._build(rngs)
        for name, module in modules.items():
            if not isinstance(module, nnx.Module):
                raise InputError(
                    f"The network {name} is a {type(module).__name__}, and must be an nnx.Module."
                )
            complete_metadata(module)
        self._names = list(modules)
        for module in modules.values():
            module.eval()
        return list(modules.values())

    def _constructed(self, seed: jax.Array) -> Arrays:
        return self._arrays(self._built(nnx.Rngs(jax.random.key(seed))))

    def _arrays(self, modules: list[nnx.Module]) -> Arrays:
        arrays: Arrays = {}
        for path, leaf in nnx.to_flat_state(nnx.state(modules)):
            arrays |= named_parts(
                self._name(path), leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
            )
        return arrays

    def _name(self, path: tuple[Any, ...]) -> str:
        return ".".join([self._names[path[0]], *map(str, path[1:])])

    def _describe(self, name: str, leaf: Any) -> Weight:
        known = leaf.get_metadata() if isinstance(leaf, nnx.Variable) else {}
        value = leaf.get_value() if known else leaf
        # An array outside any variable is a constant. It is stored too, since its module may have drawn it.
        axes = known.get("logical_axes") or tuple(
            "layers" if axis == 0 and re.search(r"\.(other_)?layers\.", name) else None
            for axis in range(len(value.shape))
        )
        return Weight(
            name,
            value.shape,
            axes,
            known.get("kind", "vector"),
            getattr(value, "dtype", np.float32),
            constructor=self._constructed,
            frozen=not isinstance(leaf, nnx.Param) and not is_state(leaf),
            is_state=is_state(leaf),
            **{
                key: known[key]
                for key in ("start", "widening", "multiplier", "active_share", "bits", "rank")
                if key in known
            },
        )


def wholes_of(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    return {whole_name(name): weight.whole or weight for name, weight in weights.items()}


def initialize(weights: Mapping[str, Weight], seed: int, mesh: Mesh) -> Arrays:
    """Makes fresh arrays, each straight onto its shards."""
    arrays: Arrays = {}
    constructed: dict[Any, dict[str, NamedSharding]] = defaultdict(dict)
    for weight in wholes_of(weights).values():
        if weight.start is None:
            constructed[weight.constructor] |= {
                name: part.sharding(mesh) for name, part in weight.parts.items()
            }
        else:
            arrays |= weight.split(weight.draw(seed, weight.sharding(mesh)), mesh)
    for constructor, shardings in constructed.items():
        # The compiler drops the weights that are not asked for.
        run = jax.jit(functools.partial(_some_of, constructor, tuple(shardings)), out_shardings=shardings)
        arrays |= run(np.uint32(seed))
    return arrays


def placed(arrays: Mapping[str, Any], weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
    """Puts arrays that the host holds onto the shards of the weights of the same names."""
    found: Arrays = {}
    for name, array in arrays.items():
        if name not in weights:
            raise InputError(f"There is no weight named {name}. {suggest(name, weights)}")
        if np.shape(array) != (weight := weights[name]).shape:
            raise InputError(
                f"{name} is given with shape {np.shape(array)}, but the config makes it {weight.shape}."
            )
        values = np.array(array, weight.dtype)
        found[name] = jax.make_array_from_callback(
            weight.shape,
            weight.sharding(mesh),
            lambda index, values=values: values[index].copy(),  # type: ignore[misc]
        )
    return found


def _some_of(constructor: Callable[[jax.Array], Arrays], names: tuple[str, ...], seed: jax.Array) -> Arrays:
    arrays = constructor(seed)
    return {name: arrays[name] for name in names}


@functools.cache
def _normal(shape: tuple[int, ...], sharding: NamedSharding | None) -> Callable[..., jax.Array]:
    """Returns a draw that is compiled once for all the weights of a shape."""

    def draw(key_data: jax.Array, mean: float, std: float) -> jax.Array:
        return mean + std * jax.random.normal(jax.random.wrap_key_data(key_data, impl="threefry2x32"), shape)

    return jax.jit(draw, out_shardings=sharding)

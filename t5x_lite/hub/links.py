"""Turns a family's weight map into a link for each weight, which is followed in either direction."""

from dataclasses import dataclass, replace

import numpy as np

from t5x_lite.hub.families.base import Family, Place, WeightMap
from t5x_lite.hub.families.tasks import OUTPUTS, TRANSFORM, TaskHead
from t5x_lite.hub.tensor_files import Index, Tensor
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.transformer import Transformer
from t5x_lite.models.weights import Networks

EMBEDDING, HEAD = "model.embedding.table", "model.head.table"


@dataclass(frozen=True)
class Link:
    place: Place
    transposed: bool
    layers: int | None = None  # of a stacked weight
    shape: tuple[int, ...] | None = None  # ours, where the settings decide it

    @property
    def names(self) -> list[str]:
        """Its tensors, a layer each."""
        return [self.place.name.format(layer) for layer in range(self.layers or 1)]

    def view(self, stored: Tensor) -> Tensor:
        """One of those tensors as we would hold it. Still only the part that is asked for is read."""
        if self.place.as_convolution and len(stored.shape) == 3:
            matrix = Tensor(stored.shape[:2], lambda index: stored.read((*index, slice(0, 1)))[..., 0])
            return matrix.transposed()
        if self.place.heads and self.place.third is not None:
            return _of_each_head(stored, self.place.third, self.place.heads).transposed()
        if self.transposed:
            return stored.transposed()
        if self.place.as_row and len(stored.shape) == 2:
            return Tensor(stored.shape[1:], lambda index: stored.read((slice(0, 1), *index))[0])
        if self.place.third is None:
            return stored
        width = stored.shape[-1] // 3
        offset = self.place.third * width

        def read_third(index: Index) -> np.ndarray:
            return stored.read((*index[:-1], slice(offset + index[-1].start, offset + index[-1].stop)))

        return Tensor((*stored.shape[:-1], width), read_third)

    def join(self, thirds: list[np.ndarray]) -> np.ndarray:
        """The tensor that they share."""
        if self.place.heads is None:
            return np.concatenate(thirds, axis=-1)
        by_head = [third.reshape(self.place.heads, -1, third.shape[1]) for third in thirds]
        return np.concatenate(by_head, axis=1).reshape(-1, thirds[0].shape[1])

    def split(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """Our array as their tensors. Thirds are left for the caller to join."""
        layers = array if self.layers else array[None]
        if self.transposed:
            layers = layers.swapaxes(1, 2)
        if self.place.as_convolution and self.transposed:
            layers = layers[..., None]
        if self.place.as_row:
            layers = layers[:, None]
        # Transformers wants every name of a bias when the head is untied, but only one of an embedding.
        copies = dict.fromkeys(self.place.copies if array.ndim == 1 else (), layers[0])
        return dict(zip(self.names, layers, strict=True)) | copies


def links(family: Family, settings: ModelSettings, head: TaskHead | None = None) -> dict[str, Link]:
    """By our name, each weight of such a model that the family has a place for."""
    weight_map, found = family.weight_map(settings), {}
    for name, weight in Networks({"model": Transformer(settings)}).weights.items():
        if place := _place(name.removeprefix("model."), weight_map):
            transposed = place.transposed or (weight.kind == "matrix" and not family.inputs_first)
            found[name] = Link(
                place, transposed, weight.shape[0] if weight.is_stacked else None, weight.shape
            )
    for ours, theirs in family.heads.items():
        found |= _dense(ours, theirs)
    for ours, theirs in family.tables(settings).items():
        found[ours] = Link(Place(theirs), transposed=False)
    if settings.tie_embeddings:
        place = found[EMBEDDING].place
        copies = (*place.copies, f"{weight_map['head']}.weight")
        found[EMBEDDING] = replace(found[EMBEDDING], place=replace(place, copies=copies))
    return found if head is None else _with_head(found, family, settings, head)


def _with_head(
    found: dict[str, Link], family: Family, settings: ModelSettings, head: TaskHead
) -> dict[str, Link]:
    task, width = family.tasks[head.task], settings.d_model

    def moved(name: str) -> str:
        is_moved = task.prefix is not None and name.startswith(family.prefix)
        return f"{task.prefix}{name.removeprefix(family.prefix)}" if is_moved else name

    for name, link in found.items():
        place = replace(link.place, name=moved(link.place.name), copies=tuple(map(moved, link.place.copies)))
        found[name] = replace(link, place=place)
    found |= _dense(OUTPUTS[head.task], task.output, (width, head.width))
    if head.task == "classify" and settings.layout == "decoder":
        del found[f"{OUTPUTS[head.task]}.bias"]
    if task.transform and head.activation != "none":
        is_pooler = settings.pooler and head.activation == "tanh"
        found |= _dense("model.pooler.dense" if is_pooler else TRANSFORM, task.transform, (width, width))
    return found


def _dense(ours: str, theirs: str, shape: tuple[int, int] | None = None) -> dict[str, Link]:
    return {
        f"{ours}.kernel": Link(Place(f"{theirs}.weight"), transposed=True, shape=shape),
        f"{ours}.bias": Link(Place(f"{theirs}.bias"), transposed=False, shape=shape and shape[1:]),
    }


def _of_each_head(stored: Tensor, third: int, heads: int) -> Tensor:
    def read(index: Index) -> np.ndarray:
        rows = stored.read((slice(0, stored.shape[0]), index[1]))
        return rows.reshape(heads, 3, -1, rows.shape[1])[:, third].reshape(-1, rows.shape[1])[index[0]]

    return Tensor((stored.shape[0] // 3, *stored.shape[1:]), read)


def _place(name: str, weight_map: WeightMap) -> Place | None:
    module, _, leaf = name.rpartition(".")
    entry = weight_map.get(name) or weight_map.get(module)
    place = Place(entry) if isinstance(entry, str) else entry
    if place is None or name in weight_map:
        return place
    return replace(place, name=f"{place.name}.{'bias' if leaf == 'bias' else 'weight'}")

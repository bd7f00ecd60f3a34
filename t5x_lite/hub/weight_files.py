"""Writes a model's weights as Transformers' safetensors, holding one shard in memory at a time."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from t5x_lite.errors import RunError
from t5x_lite.hub.links import Link

ReadWeights = Callable[[list[str]], Mapping[str, np.ndarray]]


def write_weights(
    folder: Path,
    links: Mapping[str, Link],
    shapes: Mapping[str, tuple[int, ...]],
    read: ReadWeights,
    *,
    dtype: str,
    shard_bytes: int,
) -> None:
    groups = _groups(links, shapes, shard_bytes // jnp.dtype(dtype).itemsize)
    places: dict[str, str] = {}
    total = 0
    for number, names in enumerate(groups, start=1):
        part = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
        file = folder / f"model{part}.safetensors"
        sizes = _save(_tensors(read(names), links, jnp.dtype(dtype)), file)
        places |= dict.fromkeys(sizes, file.name)
        total += sum(sizes.values())
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _save(tensors: dict[str, np.ndarray], file: Path) -> dict[str, int]:
    """Gives the bytes of each tensor, so that the tensors are freed before the next shard is read."""
    try:
        safetensors.numpy.save_file(tensors, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # also for a full disk
        raise RunError(f"Cannot write {file.name}: {error}") from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # the library makes it private, whatever the umask
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _groups(links: Mapping[str, Link], shapes: Mapping[str, tuple[int, ...]], most: int) -> list[list[str]]:
    """Our weights, by shard. Those that share a tensor stay together, even past `most` elements."""
    together: dict[str, list[str]] = {}
    for name, link in links.items():
        together.setdefault(link.place.name, []).append(name)
    groups: list[list[str]] = []
    room = 0
    for names in together.values():
        size = sum(math.prod(shapes[name]) for name in names)
        if size > room:
            groups.append([])
            room = most
        groups[-1] += names
        room -= size
    return groups


def _tensors(
    arrays: Mapping[str, np.ndarray], links: Mapping[str, Link], dtype: np.dtype
) -> dict[str, np.ndarray]:
    pieces: dict[str, list[np.ndarray]] = {}
    joins = {}
    for name in sorted(arrays, key=lambda name: links[name].place.third or 0):
        for theirs, piece in links[name].split(arrays[name]).items():
            pieces.setdefault(theirs, []).append(piece)
            joins[theirs] = links[name].join
    # safetensors writes an array's memory as it lies, so a transposed view has to be laid out anew.
    return {
        name: np.ascontiguousarray(joins[name](parts) if len(parts) > 1 else parts[0], dtype)
        for name, parts in pieces.items()
    }

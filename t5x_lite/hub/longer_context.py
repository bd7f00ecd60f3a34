"""Gives a trained model the weights for a longer context, as Longformer was made from RoBERTa."""

import logging
from collections.abc import Mapping

import jax
import numpy as np

from t5x_lite.hub.pretrained import Pretrained
from t5x_lite.models.weights import Arrays, Weight

logger = logging.getLogger(__name__)


class Lengthened(Pretrained):
    """Its learned positions repeat, which keeps what it knows of neighbours everywhere but at the joins.

    Global projections that it lacks are copies of the local ones.
    """

    def __init__(self, source: Pretrained, weights: Mapping[str, Weight]) -> None:
        self.reference, self.config = source.reference, source.config
        self.tokenizer_path = source.tokenizer_path
        self._source, stored = source, source.shapes
        self._longer = {
            name: weight.shape
            for name, weight in weights.items()
            if name.endswith(".positions.table")
            and name in stored
            and self._grows(stored[name], weight.shape)
        }
        self._copies = {
            name: local
            for name in weights.keys() - stored.keys()
            if (local := name.replace(".attention.global_", ".attention.")) in stored
        }
        if self._longer:
            logger.info(
                f"The learned positions of {self.reference} are repeated, to fill model.max_positions."
            )
        if self._copies:
            logger.info(f"The global projections start as copies of the local ones of {self.reference}.")

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored = self._source.shapes
        return stored | self._longer | {name: stored[local] for name, local in self._copies.items()}

    def read(self, shardings: Mapping[str, jax.sharding.Sharding]) -> Arrays:
        own = {name: sharding for name, sharding in shardings.items() if name not in self._copies}
        arrays = self._source.read(own)
        for name in self._longer.keys() & own.keys():
            rows = _repeating(
                len(arrays[name]), self._longer[name][0], self.config["model"]["position_offset"]
            )
            arrays[name] = jax.jit(lambda table, rows: table[rows], out_shardings=own[name])(
                arrays[name], rows
            )
        # Read again, since a step overwrites its weights in place and no two may share a buffer.
        wanted = {name: local for name, local in self._copies.items() if name in shardings}
        again = (
            self._source.read({local: shardings[name] for name, local in wanted.items()}) if wanted else {}
        )
        return arrays | {name: again[local] for name, local in wanted.items()}

    def _grows(self, stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        # With no positions of its own, a model may still have a mask decoder's.
        is_learned = self.config["model"].get("positions") in ("learned", "none")
        return is_learned and stored[0] < wanted[0] and stored[1:] == wanted[1:]


def _repeating(known: int, size: int, offset: int) -> np.ndarray:
    """Which old row each new one is. The `offset` rows before the first position are not repeated."""
    rows = np.arange(size)
    return np.where(rows < offset, rows, offset + (rows - offset) % (known - offset))

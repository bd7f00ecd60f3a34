"""A learned vector for each position, as in BERT and GPT."""

from t5x_lite.errors import InputError
from t5x_lite.kernels.embedding import lookup
from t5x_lite.models.layers import Hidden
from t5x_lite.models.positions.base import PositionIds, Positions
from t5x_lite.models.scales import embedding_std
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.weights import Weight, parameter


class Learned(Positions):
    def __init__(self, settings: ModelSettings, *, causal: bool) -> None:
        super().__init__(settings, causal=causal)
        assert settings.max_positions is not None, "the data's length is filled in before a network is built"
        shape = (settings.position_offset + settings.max_positions, settings.embedding_width)
        self.table = parameter(Weight(shape, (None, "embed"), "embedding", embedding_std(settings)))

    def embed(self, x: Hidden, positions: PositionIds) -> Hidden:
        length = x.shape[1]
        table = self.table[...][self.settings.position_offset :]
        if length > len(table):  # JAX would clamp the index without a word
            raise InputError(
                f"Sequences of {length} tokens are longer than model.max_positions={len(table)}. "
                "Lower data.length, or raise that key."
            )
        # A single token is one that is being generated, and may stand anywhere.
        return x + lookup(table if length == 1 else table[:length], positions, x.dtype)

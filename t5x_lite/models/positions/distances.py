"""DeBERTa's learned vector for each distance, which all the layers of a stack read."""

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_lite.models.layers import Norm
from t5x_lite.models.scales import embedding_std
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.weights import Weight, parameter


class Distances(nnx.Module):
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        shape = (2 * (settings.distance_buckets or settings.distance_span), settings.d_model)
        self.table = parameter(Weight(shape, (None, "embed"), "embedding", embedding_std(settings)))
        self.norm = Norm(settings, settings.d_model) if settings.distance_norm else None

    def __call__(self, distances: Int[np.ndarray, "distances"]) -> Float[Array, "distances embed"]:
        """For each value of key index minus query index."""
        vectors = self.table[...][table_rows(distances, self.settings)]
        return vectors if self.norm is None else self.norm(vectors)


def table_rows(distances: np.ndarray, settings: ModelSettings) -> np.ndarray:
    """The table runs from the farthest key ahead of a query to the farthest behind it."""
    span, buckets, steps = settings.distance_span, settings.distance_buckets, np.abs(distances)
    if buckets:
        exact = buckets // 2
        progress = np.log(np.maximum(steps, exact) / exact) / np.log((span - 1) / exact)
        # The nudge keeps a distance that lies exactly on an edge out of the bucket above.
        steps = np.minimum(steps, exact) + np.ceil(progress * (exact - 1) - 1e-9).astype(int)
    middle = buckets or span
    return np.clip(middle - np.sign(distances) * steps, 0, 2 * middle - 1)

"""Performer (Choromanski et al. 2021): the softmax, estimated with random features."""

from typing import ClassVar

from t5x_lite.kernels.attention.random_features import CHUNK, attend_by_features
from t5x_lite.kernels.dropout import Seeds
from t5x_lite.models.attention.base import Attention, Lacks, View
from t5x_lite.models.load import Held, Load
from t5x_lite.models.positions.base import Heads
from t5x_lite.models.settings import ModelSettings


class Performer(Attention):
    lacks: ClassVar[Lacks] = {
        "bias": "it never forms the logits",
        "dropout": "it never forms the weights",
        "prefix": "its running sums are either causal or not",
    }

    def mix(self, query: Heads, key: Heads, value: Heads, view: View, seeds: Seeds | None) -> Heads:
        settings, mask = self.settings, view.mask
        self.refuse(settings, prefix=mask.causal and mask.prefix is not None)
        return attend_by_features(
            query,
            key,
            value,
            mask,
            scale=settings.attention_scale,
            features=settings.random_features,
            seeds=seeds if settings.redraw_features else None,
        )

    @classmethod
    def mixing_flops(
        cls, settings: ModelSettings, queries: int, keys: int, *, causal: bool, window: int | None
    ) -> float:
        """Each query and key makes its features, and then meets the running sum."""
        return 4 * (queries + keys) * settings.num_heads * settings.random_features * settings.head_width

    @classmethod
    def mixing_held(cls, load: Load, keys: int) -> Held:
        """All in float32: the vectors again, and the running sum at each chunk."""
        vectors = 4 / load.number * load.inner
        sums = vectors * load.settings.random_features / CHUNK[load.platform] * (1 if load.causal else 2)
        return {"attention": vectors, "mixing": load.inner + sums}

"""The keys of `model` that say which tokens attend to which."""

from dataclasses import dataclass

from t5x_lite.config.keys import key
from t5x_lite.models.settings.core import CoreKeys


@dataclass(frozen=True, kw_only=True)
class PatternKeys(CoreKeys):
    attention: str = key("full", "The pattern of self-attention.")
    window: int = key(256, "In a banded layer, a token sees those less than this far away.", ge=1)
    full_attention_every: int | None = key(None, "Layers 0, N, 2N, ... of a banded stack stay full.", ge=2)

    def window_of(self, layer: int) -> int | None:
        """The band of this layer's self-attention, or None where it is full."""
        stays_full = self.full_attention_every is not None and layer % self.full_attention_every == 0
        return None if self.attention != "banded" or stays_full else self.window

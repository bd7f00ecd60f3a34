"""The keys of `model` that say what a layer is made of."""

from dataclasses import dataclass

from t5x_lite.config.keys import key
from t5x_lite.models.settings.core import CoreKeys


@dataclass(frozen=True, kw_only=True)
class BlockKeys(CoreKeys):
    block: str = key("plain", "What a layer is made of.")

"""The keys of `model` that say how a stack runs its layers."""

from dataclasses import dataclass

from t5x_lite.config.keys import key
from t5x_lite.models.settings.core import CoreKeys


@dataclass(frozen=True, kw_only=True)
class StackKeys(CoreKeys):
    stack: str = key("plain", "How the layers are run.")

"""The keys of `model` that train fewer weights, or store them smaller."""

from dataclasses import dataclass

from t5x_lite.models.settings.core import CoreKeys


@dataclass(frozen=True, kw_only=True)
class LeanKeys(CoreKeys):
    pass

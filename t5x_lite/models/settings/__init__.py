"""The `model` section of a config. Each group of parts has its keys in a file of its own."""

from dataclasses import dataclass

from t5x_lite.models.settings.blocks import BlockKeys
from t5x_lite.models.settings.core import Layout
from t5x_lite.models.settings.lean import LeanKeys
from t5x_lite.models.settings.patterns import PatternKeys
from t5x_lite.models.settings.stacks import StackKeys

__all__ = ["TRAINING_KEYS", "Layout", "ModelSettings"]

# The identity keys that leave a trained network's predictions alone. `init_from` fixes all the others.
TRAINING_KEYS = frozenset(
    {
        "dropout",
        "attention_dropout",
        "mlp_dropout",
        "output_dropout",
        "init",
        "init_std",
        "primed_attention",
        "mup_base_width",
        "redraw_features",
    }
)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(LeanKeys, BlockKeys, StackKeys, PatternKeys):
    pass

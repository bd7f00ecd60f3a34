"""Kinds of self-attention. A new one is a subclass of `Attention` in its own file, and a line in this table."""

from t5x_lite.config.registry import Registry
from t5x_lite.models.attention.base import Attention

ATTENTIONS: Registry[Attention] = Registry(
    "attention pattern",
    Attention,
    {
        "full": Attention,
        "banded": Attention,  # its window is part of the mask
    },
)

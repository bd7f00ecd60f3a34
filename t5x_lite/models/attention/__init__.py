"""Kinds of self-attention. A new one is a subclass of `Attention` in its own file, and a line in this table."""

from t5x_lite.config.registry import Registry
from t5x_lite.models.attention.base import Attention
from t5x_lite.models.attention.bigbird import BigBird
from t5x_lite.models.attention.dilated import Dilated
from t5x_lite.models.attention.disentangled import Disentangled
from t5x_lite.models.attention.linformer import Linformer
from t5x_lite.models.attention.longformer import Longformer
from t5x_lite.models.attention.performer import Performer
from t5x_lite.models.attention.transformer_xl import TransformerXL

ATTENTIONS: Registry[Attention] = Registry(
    "attention pattern",
    Attention,
    {
        "full": Attention,
        "banded": Attention,  # its window is part of the mask
        "disentangled": Disentangled,
        "transformer_xl": TransformerXL,
        "dilated": Dilated,
        "longformer": Longformer,
        "bigbird": BigBird,
        "linformer": Linformer,
        "performer": Performer,
    },
)

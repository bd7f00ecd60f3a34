"""The keys of `model` that say which tokens attend to which."""

from dataclasses import dataclass

from t5x_lite.config.keys import key
from t5x_lite.models.settings.core import CoreKeys


@dataclass(frozen=True, kw_only=True)
class PatternKeys(CoreKeys):
    attention: str = key(
        "full",
        "The pattern of self-attention: `full`, `banded`, `dilated`, `longformer`, `bigbird`, `linformer`, "
        "`performer`, `transformer_xl` or `disentangled` (DeBERTa).",
    )
    window: int = key(
        256,
        "In `banded`, `dilated` and `longformer`, a token sees those less than this many steps away.",
        ge=1,
    )
    full_attention_every: int | None = key(None, "Layers 0, N, 2N, ... of a banded stack stay full.", ge=2)
    dilation: int = key(2, "In a `dilated` head, a step of the window is this many tokens.", ge=1)
    dilated_heads: int | None = key(None, "Heads that are `dilated`, if not half. The rest are banded.", ge=1)
    global_tokens: int = key(
        1, "In `longformer`, the first tokens of a document that see all of it, and are seen by all.", ge=0
    )
    sparse_block: int = key(64, "Tokens in each of `bigbird`'s blocks.", ge=1)
    random_blocks: int = key(3, "Blocks that each of `bigbird`'s sees beyond its window and the ends.", ge=0)
    projected_keys: int = key(256, "`linformer` projects a row's keys and values down to this many.", ge=1)
    random_features: int = key(256, "Features with which `performer` estimates the softmax.", ge=1)
    redraw_features: bool = key(True, "In training, `performer` draws new features for each row and layer.")

    def window_of(self, layer: int) -> int | None:
        """The band of this layer's self-attention, or None where it is full."""
        stays_full = self.full_attention_every is not None and layer % self.full_attention_every == 0
        return None if self.attention != "banded" or stays_full else self.window

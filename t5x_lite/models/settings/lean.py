"""The keys of `model` that train fewer weights, or store them smaller."""

from dataclasses import dataclass
from typing import Literal

from t5x_lite.config.keys import key
from t5x_lite.errors import InputError
from t5x_lite.models.settings.core import CoreKeys

METHOD_KEYS = ("lora_rank", "adapter_width", "prompt_tokens")  # any of them freezes the model's own weights
# These can be multiplied out into ordinary weights.
MERGEABLE_KEYS = frozenset({"lora_rank", "lora_alpha", "lora_targets", "weight_bits", "weight_rank"})
LEAN_KEYS = MERGEABLE_KEYS | {*METHOD_KEYS, "prompts_per_row"}


@dataclass(frozen=True, kw_only=True)
class LeanKeys(CoreKeys):
    lora_rank: int | None = key(None, "Freezes the model, and trains LoRA's updates of this rank.", ge=1)
    lora_alpha: float = key(16.0, "LoRA's updates are scaled by this over their rank.", gt=0)
    lora_targets: tuple[str, ...] | None = key(
        None, "The layers' projections that LoRA updates, such as `query,value`. By default, all."
    )
    adapter_width: int | None = key(
        None, "Freezes the model, and trains a bottleneck this wide after each sublayer.", ge=1
    )
    prompt_tokens: int | None = key(
        None, "Freezes the model, and trains this many vectors that open each text.", ge=1
    )
    prompts_per_row: int = key(8, "In prompt tuning, the most texts that share a packed row.", ge=1)
    weight_bits: Literal[4, 8] | None = key(
        None, "Stores the layers' matrices in this many bits, and token tables in 8. They are then frozen."
    )
    weight_rank: int | None = key(
        None,
        "Stores each of the layers' matrices as two factors of this rank, where those are smaller.",
        ge=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_targets == ():
            raise InputError("model.lora_targets is empty. Name some projections, or set it to None for all.")

    def prompt_places(self, *, packed: bool) -> int:
        """How much longer prompt tuning makes a row."""
        return (self.prompt_tokens or 0) * (self.prompts_per_row if packed else 1)

    @property
    def is_frozen(self) -> bool:
        """Whether only what is added to the model is trained."""
        return any(getattr(self, name) for name in METHOD_KEYS)

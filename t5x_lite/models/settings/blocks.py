"""The keys of `model` that say what a layer is made of, and MobileBERT's output layer."""

from dataclasses import dataclass

from t5x_lite.config.keys import key
from t5x_lite.errors import InputError
from t5x_lite.models.settings.core import MOST_LAYERS, CoreKeys


@dataclass(frozen=True, kw_only=True)
class BlockKeys(CoreKeys):
    block: str = key(
        "plain", "What a layer is made of: `plain`, `bottleneck` (MobileBERT) or `grouped` (SqueezeBERT)."
    )
    groups: int = key(4, "Groups that a grouped block splits its projections into.", ge=1)
    bottleneck_dim: int = key(128, "Width inside a bottleneck block.", ge=1)
    bottleneck_values: bool = key(
        False, "Attention's values are made inside the bottleneck too, and it has one entrance, not two."
    )
    stacked_mlps: int = key(4, "MLPs in a bottleneck block, one after another.", ge=1, le=MOST_LAYERS)
    wide_output: bool = key(
        False, "The output layer reads all of `d_model`, with columns of its own past `embedding_dim`."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wide_output and (not self.output_transform or self.mup_base_width):
            raise InputError("model.wide_output needs model.output_transform=true, and does not suit µP.")

    @property
    def output_extension(self) -> int:
        """The output layer's columns past those of the embedding."""
        return max(self.d_model - self.embedding_width, 0) if self.wide_output else 0

"""The keys of `model` for kinds of stack, and for attention that scores by distance."""

from dataclasses import dataclass

from t5x_lite.config.keys import key
from t5x_lite.errors import InputError
from t5x_lite.models.settings.core import CoreKeys


@dataclass(frozen=True, kw_only=True)
class StackKeys(CoreKeys):
    stack: str = key(
        "plain",
        "`plain`; `hourglass`, with shorter middle layers; or `trigram`, with MobileBERT's embeddings.",
    )
    pool_size: int = key(2, "Tokens that an hourglass averages into one.", ge=2)
    pooled_layers: int | None = key(None, "An hourglass's middle layers, if not half of all.", ge=1)

    segment_length: int | None = key(
        None, "`transformer_xl` attention reads a row in segments of this length, if not as one.", ge=1
    )
    memory_length: int | None = key(
        None, "Tokens before its start that such a segment sees, if not `segment_length`.", ge=0
    )

    distance_span: int = key(512, "In `disentangled` attention, distances past this share a vector.", ge=1)
    distance_buckets: int | None = key(
        None, "Vectors for each direction, if fewer: half hold one distance each, as in DeBERTa v2.", ge=4
    )
    distance_norm: bool = key(False, "Normalize those vectors, as in DeBERTa v2.")
    distance_projections: bool = key(
        True, "They have projections of their own. DeBERTa v2 uses the tokens' query and key."
    )
    key_biases: bool = key(True, "`attention_biases` covers the keys of `disentangled` attention too.")

    def __post_init__(self) -> None:
        super().__post_init__()
        shallowest = min(self.num_layers, self.decoder_depth)
        if self.stack == "hourglass" and (self.pooled_layers or 0) > shallowest:
            raise InputError(
                f"model.pooled_layers={self.pooled_layers} is more than a stack's {shallowest} layers. "
                "They count among model.num_layers: lower the first or raise the second."
            )
        if self.memory_length is not None and self.segment_length is None:
            raise InputError(
                "model.memory_length needs model.segment_length: a row that is one segment has nothing "
                "before it to remember."
            )
        if self.distance_buckets and self.distance_span <= self.distance_buckets // 2 + 1:
            raise InputError(
                f"model.distance_span={self.distance_span} leaves no distances for the wider half of "
                f"model.distance_buckets={self.distance_buckets}. Raise the first or lower the second."
            )

"""What a part of a stack is told, so that it can say how many bytes of activations it holds."""

from dataclasses import dataclass

from t5x_lite.models.settings import ModelSettings

# Bytes for one row, on one device. The names are those that remat policies keep (`depth.KEPT`), or:
#   input   the layer's input, which every policy keeps
#   cheap   what the compiler would rather recompute than keep, unless the layers are scanned
#   any other name, for what only `remat=none` keeps
Held = dict[str, float]


@dataclass(frozen=True)
class Load:
    settings: ModelSettings  # with the type of its numbers decided
    length: int
    causal: bool
    platform: str
    tensor: int = 1  # the devices that share the heads and the MLP
    encoded: int = 0  # the length of the encoder's output, where there is cross-attention
    biased: bool = False
    prefix: bool = False

    @property
    def number(self) -> int:
        return bytes_per_number(self.settings)

    @property
    def stream(self) -> float:
        """The bytes of a row of hidden states."""
        return self.number * self.length * self.settings.d_model

    @property
    def heads(self) -> float:
        return self.settings.num_heads / self.tensor

    @property
    def inner(self) -> float:
        """The bytes of a row of queries."""
        return self.number * self.length * self.heads * self.settings.head_width

    @property
    def per_key(self) -> float:
        return self.number * max(self.settings.kv_heads / self.tensor, 1) * self.settings.head_width

    @property
    def hidden(self) -> float:
        """The bytes of a row inside the MLP."""
        return self.number * self.length * self.settings.mlp_width / self.tensor

    @property
    def norm(self) -> float:
        """The bytes that a norm of the hidden states works in."""
        return 3 * 4 * self.length * self.settings.d_model


def together(*parts: Held) -> Held:
    return {name: sum(part.get(name, 0) for part in parts) for names in parts for name in names}


def bytes_per_number(settings: ModelSettings) -> int:
    return 2 if settings.dtype == "bfloat16" else 4

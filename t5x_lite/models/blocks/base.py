"""One Transformer layer: self-attention, cross-attention where there is an encoder, and an MLP."""

from collections.abc import Callable

from flax import nnx

from t5x_lite.kernels.dropout import Seeds, branch, dropout
from t5x_lite.models.attention import ATTENTIONS
from t5x_lite.models.attention.base import Attention, View
from t5x_lite.models.layers import MLP, Hidden, Norm
from t5x_lite.models.load import Held, Load, together
from t5x_lite.models.settings import ModelSettings
from t5x_lite.parallel.sharding import constrain

Sublayer = Callable[[Hidden, Seeds | None], Hidden]


class Block(nnx.Module):
    def __init__(self, settings: ModelSettings, *, cross: bool) -> None:
        self.settings = settings
        own_norms = settings.norm_place != "parallel"
        self.attention = ATTENTIONS.find(settings.attention).in_layer(cross=cross)(settings)
        self.attention_norm = Norm(settings, settings.d_model)
        self.cross_attention = Attention(settings) if cross else None
        self.cross_attention_norm = Norm(settings, settings.d_model) if cross and own_norms else None
        self.mlp = MLP(settings)
        self.mlp_norm = Norm(settings, settings.d_model) if own_norms else None

    def __call__(self, x: Hidden, view: View, cross_view: View | None, seeds: Seeds | None) -> Hidden:
        sublayers: list[tuple[Norm | None, Sublayer]] = [
            (self.attention_norm, lambda h, seeds: self.attention(h, view, seeds)),
            (self.mlp_norm, self.mlp),
        ]
        if (cross := self.cross_attention) is not None and cross_view is not None:
            sublayers.insert(1, (self.cross_attention_norm, lambda h, seeds: cross(h, cross_view, seeds)))

        post_norm = self.settings.norm_place == "post"
        h = x
        for index, (norm, sublayer) in enumerate(sublayers):
            if norm is not None:  # without its own norm, a parallel sublayer reads what the first one read
                h = x if post_norm else norm(x)
            update = sublayer(h, branch(seeds, 2 * index))
            x = x + dropout(update, self.settings.dropout, branch(seeds, 2 * index + 1))
            x = constrain(norm(x) if post_norm and norm is not None else x, "batch", "length", "embed")
        return x

    @classmethod
    def flops(
        cls, settings: ModelSettings, length: int, *, causal: bool, window: int | None, encoded: int = 0
    ) -> float:
        """For one row. `encoded` is the length of the encoder's output, where there is cross-attention."""
        pattern = ATTENTIONS.find(settings.attention).in_layer(cross=bool(encoded))
        own = pattern.flops(settings, length, length, causal=causal, window=window)
        cross = Attention.flops(settings, length, encoded, causal=False, window=None) if encoded else 0
        return (
            own
            + cross
            + 2 * length * settings.d_model * settings.mlp_width * (3 if settings.gated_mlp else 2)
        )

    @classmethod
    def held(cls, load: Load) -> Held:
        """Its activations."""
        own = ATTENTIONS.find(load.settings.attention).in_layer(cross=bool(load.encoded)).held(load)
        cross = Attention.held(load, cross=True) if load.encoded else {}
        return together({"input": load.stream}, own, cross, mlp_held(load))


def mlp_held(load: Load) -> Held:
    """An MLP's activations, and those of its norm."""
    return {
        "mlp": (2 if load.settings.gated_mlp else 1) * load.hidden,
        "matmul_inputs": load.stream + load.hidden,
        "cheap": load.norm + 3 * load.hidden,
    }

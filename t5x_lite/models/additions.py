"""Small trained modules that correct a frozen projection. Each starts out changing nothing."""

import jax
from flax import nnx

from t5x_lite.models.compact import Factors
from t5x_lite.models.layers import ACTIVATIONS, Linear
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.weights import Weight, parameter


class LoRA(nnx.Module):
    """An update of low rank (Hu et al. 2021).

    The paper's alpha / rank is folded into the size of `up`'s steps, as µP's multipliers are. So merging is
    `kernel + down @ up`, whatever the config said.
    """

    def __init__(self, settings: ModelSettings, rank: int, kernel: Weight) -> None:
        (inputs, outputs), (reads, writes) = kernel.shape[-2:], kernel.axes[-2:]
        scale = settings.lora_alpha / rank
        self.down = parameter(Weight((inputs, rank), (reads, None), "matrix", (3 * inputs) ** -0.5))
        self.up = parameter(Weight((rank, outputs), (None, writes), "matrix", multiplier=scale))

    @property
    def update(self) -> Factors:
        return Factors(self.down[...], self.up[...])


class Adapter(nnx.Module):
    """A bottleneck on a sublayer's output, with a residual path of its own (Houlsby et al. 2019)."""

    def __init__(self, settings: ModelSettings, width: int, kernel: Weight) -> None:
        outputs = kernel.shape[-1]
        self.down = Linear(settings, (outputs, width), ("embed", None), bias=True)
        self.up = Linear(settings, (width, outputs), (None, "embed"), bias=True, gain=0.0)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.up(ACTIVATIONS["gelu"](self.down(x)))

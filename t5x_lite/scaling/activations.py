"""The bytes of activations that one sequence costs one device, in one stack of layers."""

from dataclasses import dataclass

from t5x_lite.models.depth import KEPT
from t5x_lite.models.load import Held, Load
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.stacks import STACKS


@dataclass(frozen=True)
class StackLoad:
    """A stack, and the lengths of what it reads. Its parts say what they hold; this applies the remat policy."""

    settings: ModelSettings
    depth: int
    causal: bool
    length: int
    memory_length: int = 0  # of the encoder's output, where there is cross-attention
    biased: bool = False
    prefix: bool = False

    def kept(self, remat: str, tensor: int, platform: str) -> float:
        """What a layer keeps for the backward pass, on average."""

        def is_kept(name: str) -> bool:
            if remat != "none":
                return name == "input" or name in KEPT[remat]
            # Unrolled, the compiler recomputes what is cheap. A loop has to store all that autodiff asks for.
            return name != "cheap" or bool(self.settings.scan_layers)

        layers = self._layers(tensor, platform)
        return sum(size for held in layers for name, size in held.items() if is_kept(name)) / self.depth

    def working(self, tensor: int, platform: str) -> float:
        """The most that the one layer being differentiated holds."""
        return max(sum(held.values()) - held.get("cheap", 0) for held in self._layers(tensor, platform))

    def _layers(self, tensor: int, platform: str) -> list[Held]:
        load = Load(
            self.settings,
            self.length,
            self.causal,
            platform,
            tensor,
            self.memory_length,
            self.biased,
            self.prefix,
        )
        return STACKS.find(self.settings.stack).held(load, self.depth)

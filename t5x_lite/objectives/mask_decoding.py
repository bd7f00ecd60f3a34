"""DeBERTa's objective (He et al. 2021): MLM, predicted through the enhanced mask decoder.

As in the paper, the decoder serves pretraining alone. The model that results is the encoder without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flax import nnx

from t5x_lite.kernels.dropout import branch
from t5x_lite.models.blocks.base import Block
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.stacks.mask_decoder import PASSES, MaskDecoder
from t5x_lite.objectives.base import Step, Term
from t5x_lite.objectives.example import Batch, Shapes, first_stack_length, model_inputs
from t5x_lite.objectives.mlm import MaskedLM


@dataclass(frozen=True, kw_only=True)
class MaskDecoding(MaskedLM):
    learns_positions = True

    def networks(self, model: ModelSettings) -> dict[str, nnx.Module]:
        return super().networks(model) | {"mask_decoder": MaskDecoder(model)}

    def loss(self, networks: Mapping[str, Any], batch: Batch, step: Step) -> dict[str, Term]:
        model, seeds = networks["model"], branch(step.dropout_seeds, 0)
        inputs, aligned = model.prompted(model_inputs(batch)[0])
        hidden = networks["mask_decoder"](model.encoder, model.embed(inputs), inputs, seeds)
        return {"token": self.token_term(model, aligned(hidden), batch)}

    def flops(self, model: ModelSettings, shapes: Shapes) -> float:
        window = model.window_of(model.num_layers - 1)
        last_layer = Block.flops(model, first_stack_length(model, shapes), causal=False, window=window)
        return super().flops(model, shapes) + (PASSES - 1) * last_layer

"""The matrix arithmetic of one forward pass over one row, with a multiply-add counted as 2."""

from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.stacks import STACKS


def forward_flops(settings: ModelSettings, length: int, *, decoder_length: int = 0, scored: int = 0) -> float:
    """Counts only what is needed: the visible part of attention, and the head on `scored` positions."""
    stack = STACKS.find(settings.stack)
    flops = stack.flops(settings, settings.num_layers, length, causal=settings.layout == "decoder")
    if settings.layout == "encoder_decoder":
        flops += stack.flops(settings, settings.decoder_depth, decoder_length, causal=True, encoded=length)
    return flops + scored * _head(settings)


def _head(settings: ModelSettings) -> float:
    if not settings.output_transform:
        return 2 * settings.d_model * settings.vocab_rows
    return (
        2 * (settings.embedding_width + settings.output_extension) * (settings.d_model + settings.vocab_rows)
    )

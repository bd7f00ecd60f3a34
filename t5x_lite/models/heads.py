"""What sits on top of a stack: the vocabulary head and the pooler."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_lite.kernels.vocabulary_loss import vocabulary_loss
from t5x_lite.models.layers import ACTIVATIONS, Embedding, Hidden, Linear, Norm
from t5x_lite.models.scales import base_std, logit_multiplier, multiplied
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.weights import Weight, parameter


class Logits(NamedTuple):
    """Logits over the vocabulary, as the factors that make them. Multiplied out, they may not fit in memory."""

    features: Hidden
    table: Float[Array, "vocab embed"]
    bias: Float[Array, "vocab"] | None

    def whole(self) -> Float[Array, "batch length vocab"]:
        logits = jnp.einsum("btd,vd->btv", self.features, self.table, preferred_element_type=jnp.float32)
        return logits if self.bias is None else logits + self.bias


class VocabularyHead(nnx.Module):
    def __init__(self, settings: ModelSettings, embedding: Embedding) -> None:
        self.settings = settings
        transforms, rows = settings.output_transform, settings.vocab_rows
        width = settings.embedding_width if transforms else settings.d_model
        tied, factor = settings.tie_embeddings, logit_multiplier(settings)
        read = width + settings.output_extension
        self.transform = (
            Linear(settings, (settings.d_model, read), ("embed", None), bias=True) if transforms else None
        )
        self.norm = multiplied(Norm(settings, read), factor if tied else 1.0) if transforms else None
        std = base_std(settings, read)
        untied = Embedding(rows, width, std=std, axis="vocab")
        self.table = (embedding if tied else multiplied(untied, factor)).table
        self.extension = Embedding(rows, read - width, std=std, axis="vocab").table if read > width else None
        self.bias = parameter(Weight((rows,), ("vocab",), "vector")) if settings.output_bias else None

    def logits(self, hidden: Hidden) -> Float[Array, "batch length vocab"]:
        return self.factored(hidden).whole()

    def factored(self, hidden: Hidden) -> Logits:
        if self.transform is not None and self.norm is not None:
            hidden = self.norm(ACTIVATIONS[self.settings.activation](self.transform(hidden)))
        if self.settings.scale_output:
            hidden = hidden * hidden.shape[-1] ** -0.5
        table = self.table[...].astype(hidden.dtype)
        if self.extension is not None:
            table = jnp.concatenate([table, self.extension[...].astype(hidden.dtype)], axis=1)
        return Logits(hidden, table, None if self.bias is None else self.bias[...])

    def loss(
        self,
        hidden: Hidden,
        targets: Int[Array, "batch length"],
        weights: Float[Array, "batch length"],
        *,
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
    ) -> tuple[Float[Array, ""], Float[Array, "batch length"]]:
        """The weighted sum to train on, and each token's plain cross-entropy. Never holds all the logits."""
        return vocabulary_loss(
            *self.factored(hidden),
            targets,
            weights,
            z_loss=z_loss,
            label_smoothing=label_smoothing,
            chunks=self.settings.loss_chunks,
        )


class Pooler(nnx.Module):
    """BERT's summary of a text, made from the hidden state of its first token."""

    def __init__(self, settings: ModelSettings) -> None:
        width = settings.d_model
        self.dense = Linear(settings, (width, width), ("embed", None), bias=True)

    def __call__(self, first: Float[Array, "... embed"]) -> Float[Array, "... embed"]:
        return jnp.tanh(self.dense(first))

"""The one Transformer, in its three layouts."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx

from t5x_lite.kernels.dropout import Seeds, branch
from t5x_lite.models.heads import Pooler, VocabularyHead
from t5x_lite.models.inputs import Inputs
from t5x_lite.models.layers import Embedding, Hidden
from t5x_lite.models.lean import make_lean
from t5x_lite.models.priming import prime
from t5x_lite.models.prompt import Prompt
from t5x_lite.models.scales import embedding_multiplier, embedding_std, logit_multiplier, multiplied
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.stacks import STACKS
from t5x_lite.models.stacks.base import Encoded


class Transformer(nnx.Module):
    """Calls take dropout `seeds`, one for each row. Without them there is no dropout."""

    def __init__(
        self, settings: ModelSettings, *, vocabulary_head: bool = True, embedding: Embedding | None = None
    ) -> None:
        self.settings = settings
        layout, stack = settings.layout, STACKS.find(settings.stack)
        self.embedding = embedding or multiplied(
            Embedding(
                settings.vocab_rows, settings.embedding_width, std=embedding_std(settings), axis="vocab"
            ),
            embedding_multiplier(settings),
        )
        self.encoder = None if layout == "decoder" else stack(settings, settings.num_layers, causal=False)
        self.decoder = (
            None
            if layout == "encoder"
            else stack(settings, settings.decoder_depth, causal=True, cross=layout == "encoder_decoder")
        )
        for each in filter(None, (self.encoder, self.decoder)) if settings.primed_attention else ():
            prime(each)
        self.head = VocabularyHead(settings, self.embedding) if vocabulary_head else None
        self.pooler = Pooler(settings) if settings.pooler else None
        last = self.decoder or self.encoder
        if self.head and settings.tie_embeddings and not self.head.norm and last and last.final_norm:
            # Such a head has no weight of its own to fold µP's multiplier into.
            last.final_norm = multiplied(last.final_norm, logit_multiplier(settings))
        # The pooler is left to train, as part of a task's head.
        make_lean([self.embedding, self.encoder, self.decoder, self.head], settings)
        self.prompt = Prompt(settings, settings.prompt_tokens) if settings.prompt_tokens else None

    def __call__(
        self, inputs: Inputs, decoder_inputs: Inputs | None = None, seeds: Seeds | None = None
    ) -> Hidden:
        """A hidden state for each of `decoder_inputs`, which only an encoder-decoder takes, or else of `inputs`."""
        if self.encoder is None:
            return self.decode(inputs, None, seeds)
        if decoder_inputs is not None:
            return self.decode(decoder_inputs, self.encode(inputs, seeds), seeds)
        read, aligned = self.prompted(inputs)
        return aligned(self._encoded(read, seeds).hidden)

    def encode(self, inputs: Inputs, seeds: Seeds | None = None) -> Encoded:
        """What a decoder attends to, which includes a prompt's places."""
        return self._encoded(self.prompted(inputs)[0], seeds)

    def decode(self, inputs: Inputs, encoded: Encoded | None, seeds: Seeds | None = None) -> Hidden:
        assert self.decoder is not None, "this layout has no decoder"
        read, aligned = self.prompted(inputs) if self.encoder is None else (inputs, _unchanged)
        return aligned(self.decoder(self.embed(read), read, branch(seeds, 1), encoded))

    def prompted(self, inputs: Inputs) -> tuple[Inputs, Callable[[Hidden], Hidden]]:
        """What the first stack reads, and a function that lines its output up with `inputs` again."""
        return (inputs, _unchanged) if self.prompt is None else self.prompt.before(inputs)

    def embed(self, inputs: Inputs) -> Hidden:
        x = self.embedding(
            inputs.ids, jnp.dtype("bfloat16" if self.settings.dtype == "bfloat16" else "float32")
        )
        if self.prompt is not None:
            x = x + self.prompt(inputs.ids, x.dtype)
        return x * x.shape[-1] ** 0.5 if self.settings.scale_embeddings else x

    def _encoded(self, read: Inputs, seeds: Seeds | None) -> Encoded:
        assert self.encoder is not None, "this layout has no encoder"
        return Encoded(self.encoder(self.embed(read), read, branch(seeds, 0)), read)


def _unchanged(hidden: Hidden) -> Hidden:
    return hidden

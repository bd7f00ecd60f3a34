"""What a search asks of a model: the next token's logits, one step after another."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t5x_lite.models.inputs import Inputs
from t5x_lite.models.stacks.base import Encoded
from t5x_lite.models.transformer import Transformer

Tokens = Int[Array, "batch beams"]
Logits = Float[Array, "batch beams vocab"]


@dataclass(frozen=True)
class Prompts:
    """What a batch's decoder starts from. An encoder-decoder's `ids` are just its start token."""

    ids: Int[Array, "batch width"]
    lengths: Int[Array, "batch"]
    source: Inputs | None  # for the encoder
    prefix: Int[Array, "batch"] | None  # the leading tokens that see each other
    beams: int
    room: int  # for this many new tokens

    @property
    def last(self) -> Tokens:
        last = jnp.take_along_axis(self.ids, self.lengths[:, None] - 1, axis=1)
        return jnp.repeat(last, self.beams, axis=1)


class Stepper(Protocol):
    def start(self) -> Any:
        """The state before step 0, which is given each prompt's last token."""

    def advance(self, state: Any, tokens: Tokens, step: jax.Array) -> tuple[Logits, Any]: ...

    def follow(self, state: Any, parents: Tokens) -> Any:
        """The state once each beam has become a copy of its parent."""


class WholeRows:
    """Runs the model on the whole row again for each token. It is slow, and right for any causal model."""

    def __init__(self, model: Transformer, prompts: Prompts, width: int) -> None:
        self.model, self.prompts, self.width = model, prompts, width
        self.encoded = None
        if (source := prompts.source) is not None:
            encoded = model.encode(source)
            arrays = {name: self._for_each_beam(array) for name, array in vars(encoded.inputs).items()}
            self.encoded = Encoded(self._for_each_beam(encoded.hidden), Inputs(**arrays))

    def start(self) -> Int[Array, "batch beams width"]:
        ids = jnp.pad(self.prompts.ids, ((0, 0), (0, self.width - self.prompts.ids.shape[1])))
        return jnp.repeat(ids[:, None], self.prompts.beams, axis=1)

    def advance(self, state: jax.Array, tokens: Tokens, step: jax.Array) -> tuple[Logits, jax.Array]:
        assert self.model.head is not None
        place = (self.prompts.lengths - 1 + step)[:, None, None]
        state = jnp.where(jnp.arange(self.width) == place, tokens[..., None], state)
        inputs = Inputs(state.reshape(-1, self.width), prefix=self._for_each_beam(self.prompts.prefix))
        hidden = self.model.decode(inputs, self.encoded).reshape(*state.shape, -1)
        latest = jnp.take_along_axis(hidden, place[..., None], axis=2, mode="clip")[:, :, 0]
        return self.model.head.logits(latest), state

    def follow(self, state: jax.Array, parents: Tokens) -> jax.Array:
        return of_beams(state, parents)

    def _for_each_beam(self, rows: Any) -> Any:
        return jax.tree.map(lambda array: jnp.repeat(array, self.prompts.beams, axis=0), rows)


def of_beams(array: jax.Array, beams: Tokens) -> jax.Array:
    """Picks along the second axis, for each row."""
    return jax.vmap(lambda row, picked: row[picked])(array, beams)

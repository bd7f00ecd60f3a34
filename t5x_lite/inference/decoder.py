"""From ids to ids: batches the sources, and runs a search on each batch as one compiled loop."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from t5x_lite.data.vocabulary import Vocabulary
from t5x_lite.errors import InputError, RunError
from t5x_lite.inference.batching import (
    Ids,
    bucket,
    by_length,
    last_position,
    last_written,
    on_mesh,
    padded_rows,
    prefixes,
)
from t5x_lite.inference.beams import beam_search
from t5x_lite.inference.cache import Cached, uncovered_part
from t5x_lite.inference.few_rows import separate_layers
from t5x_lite.inference.rules import NO_TOKEN, STUCK, Rules
from t5x_lite.inference.sampling import sample
from t5x_lite.inference.search import Search
from t5x_lite.inference.stepping import Prompts, Stepper, WholeRows
from t5x_lite.models.blocks.base import Block
from t5x_lite.models.inputs import Inputs
from t5x_lite.models.transformer import Transformer
from t5x_lite.models.weights import Arrays, Networks
from t5x_lite.wording import counted

logger = logging.getLogger(__name__)

Bound = tuple[Transformer, list[Block]]  # with the cache, the decoder's layers stand apart


@dataclass(frozen=True)
class Output:
    tokens: list[int]  # without the one that ended it
    finished: bool  # false if it ran out of room
    score: float | None = None  # a beam's


class Decoder:
    """Keeps its compiled loops. On several hosts, each gives all the sources and gets all the outputs.

    With `prefix`, a decoder-only model reads each source in both directions, or only those that a call marks
    in `both_ways`. In a batch, each sample counts.
    """

    def __init__(
        self,
        networks: Networks,
        mesh: Mesh,
        vocabulary: Vocabulary,
        *,
        batch_size: int = 8,
        prefix: bool = False,
        cache: bool = True,
    ) -> None:
        self._networks, self._mesh, self._vocabulary = networks, mesh, vocabulary
        model = networks.bind(networks.weights)["model"]  # type: ignore[arg-type]
        self._settings, self._batch_size = model.settings, batch_size
        self._has_encoder = model.settings.layout == "encoder_decoder"
        self._prefix = prefix and not self._has_encoder
        if part := uncovered_part(model):
            logger.info(f"The key/value cache does not cover {part}, so each token runs the whole row again.")
        self._is_cached = cache and part is None
        self._run = on_mesh(self._search, mesh, static=["search"])

    def __call__(self, weights: Arrays, sources: Sequence[Ids], search: Search) -> list[list[Output]]:
        """Each source's `search.samples` outputs."""
        return self.with_weights(weights)(sources, search)

    def with_weights(self, weights: Arrays) -> Callable[..., list[list[Output]]]:
        """For many calls with the same weights. It holds a copy of the decoder's layers, and not the original."""
        model, layers = self._networks.bind(weights)["model"], []
        if self._is_cached:
            with jax.set_mesh(self._mesh):
                layers = separate_layers(model.decoder.layers)
            model.decoder.layers = None
        return functools.partial(self._decode, (model, layers))

    def room_after(self, source: Ids) -> int | None:
        """The most tokens that can follow it, if there is a limit. The last one is never read."""
        longest = last_written(self._settings)
        return longest if longest is None or self._has_encoder else longest - len(source) + 1

    def _decode(
        self, bound: Bound, sources: Sequence[Ids], search: Search, both_ways: Sequence[bool] | None = None
    ) -> list[list[Output]]:
        self._check(sources, search)
        search = replace(search, ends=tuple(sorted({self._vocabulary.eos, *search.ends})))
        copies = search.samples if search.beams == 1 else 1
        rows = [source for source in sources for _ in range(copies)]
        outputs: dict[int, list[Output]] = {}
        for numbers in by_length([len(row) for row in rows], self._batch_size):
            ids, lengths = padded_rows([rows[number] for number in numbers], last_position(self._settings))
            most = search.max_new_tokens
            limits = np.array([min(self.room_after(rows[n]) or most, most) for n in numbers], np.int32)
            batch = {
                "ids": ids,
                "lengths": lengths,
                "limits": limits,
                "minimums": np.full_like(limits, search.min_new_tokens),
                "seeds": np.array([(search.seed, number) for number in numbers], np.uint32),
            }
            if self._prefix:
                batch["prefix"] = prefixes(lengths, both_ways, [number // copies for number in numbers])
            # What the batch holds is taken out of the options, since each set of those is compiled.
            room = bucket(int(limits.max()), last_written(self._settings))
            shape = replace(search, max_new_tokens=room, min_new_tokens=0, seed=0)
            written, scores = self._run(bound, batch, search=shape)
            for row, number in enumerate(numbers):
                outputs[number] = _outputs(
                    written[row], None if scores is None else scores[row], limits[row], search
                )
        return [
            [output for number in range(first, first + copies) for output in outputs[number]]
            for first in range(0, len(rows), copies)
        ]

    def _search(self, bound: Bound, batch: Mapping[str, jax.Array], search: Search) -> tuple[Any, Any]:
        (model, layers), ids, lengths, source = bound, batch["ids"], batch["lengths"], None
        if self._has_encoder:
            source, start = Inputs(ids, lengths), getattr(self._vocabulary, self._settings.decoder_start)
            ids, lengths = jnp.full_like(ids[:, :1], start), jnp.ones_like(lengths)
        prompts = Prompts(ids, lengths, source, batch.get("prefix"), search.beams, search.max_new_tokens)
        width = bucket(ids.shape[1] + prompts.room - 1, last_written(self._settings))
        stepper: Stepper = Cached(model, layers, prompts) if layers else WholeRows(model, prompts, width)
        rules = Rules(search, prompts, batch["limits"], batch["minimums"], self._vocabulary.size)
        if search.beams > 1:
            return beam_search(stepper, rules)
        return sample(stepper, rules, batch["seeds"]), None

    def _check(self, sources: Sequence[Ids], search: Search) -> None:
        longest, size = last_position(self._settings), self._vocabulary.size
        for number, source in enumerate(sources, start=1):
            if len(source) == 0:
                raise InputError(f"Prompt {number} has no tokens.")
            if longest is not None and len(source) > longest:
                raise InputError(
                    f"Prompt {number} has {len(source):,} tokens, but the model has learned only {longest:,} "
                    f"positions. Shorten it by {counted(len(source) - longest, 'token')} or more."
                )
        for token in (*search.ends, search.first_token or 0, search.last_token or 0):
            if not 0 <= token < size:
                raise InputError(f"The id {token} cannot open or end a text: the tokenizer has {size:,} ids.")


def _outputs(written: np.ndarray, scores: np.ndarray | None, limit: int, search: Search) -> list[Output]:
    outputs = []
    for beam, row in enumerate(written[: search.samples]):
        tokens = row[row != NO_TOKEN].tolist()
        if STUCK in tokens or (scores is not None and not np.isfinite(scores[beam])):
            if beam:  # fewer texts are possible than were asked for
                break
            raise RunError(
                "No token can be written: the model's logits are not finite, or the options rule out every one."
            )
        has_end = tokens[-1] in search.ends
        was_forced = search.last_token is not None and len(tokens) == limit
        score = None if scores is None else float(scores[beam])
        outputs.append(Output(tokens[:-1] if has_end else tokens, has_end and not was_forced, score))
    return outputs

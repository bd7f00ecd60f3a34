"""The entities of a text, with their places in it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp

from t5x_lite.data.labelled.tagging import Tagging
from t5x_lite.inference.jobs.base import Batch, Job, Options, Result, Texts, inputs_of


class Tag(Job):
    head = "tag_head"

    def forward(self, networks: Mapping[str, Any], batch: Batch) -> jax.Array:
        return networks["tag_head"](networks["model"](inputs_of(batch)).astype(jnp.float32))

    def __call__(self, inputs: Sequence[Texts], options: Options) -> list[Result]:
        model, labels, overlap = self.model, self.objective["labels"], self.objective.get("overlap")
        texts = [
            Tagging.of_text(text, model.tokenizer, self.frame, model.length, overlap) for (text,) in inputs
        ]
        outputs = iter(self.outputs([row for text in texts for row in text.rows], options))
        found = (text.entities(list(itertools.islice(outputs, len(text.rows))), labels) for text in texts)
        return [{"entities": [asdict(entity) for entity in entities]} for entities in found]

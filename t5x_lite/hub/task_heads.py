"""The head that a fine-tuning run starts with."""

import logging
from collections.abc import Collection, Container, Mapping
from typing import Any

import jax

from t5x_lite.hub.families.tasks import OUTPUTS, TaskHead
from t5x_lite.hub.matching import families_with
from t5x_lite.hub.pretrained import Pretrained
from t5x_lite.models.settings import ModelSettings
from t5x_lite.models.weights import Arrays
from t5x_lite.wording import listed

logger = logging.getLogger(__name__)


def usual_activation(settings: ModelSettings) -> str:
    """That of Transformers' classifier for such a model, so that the result can be exported."""
    for family in families_with(settings):
        if "classify" in family.tasks:
            return family.tasks["classify"].activation or settings.activation
    return "none" if settings.layout == "decoder" else "tanh"


def without_other_head(source: Pretrained, objective: Mapping[str, Any]) -> Pretrained:
    """A head of the right shape would load, though it was trained to mean something else."""
    held = TaskHead.of(source.config.get("objective", {}), source.shapes)
    if held is None:
        return source
    output = OUTPUTS.get(objective["name"], OUTPUTS[held.task])
    wanted = TaskHead.of(objective, {f"{output}.kernel"})
    if wanted is None or wanted == held or not (objective["name"] in OUTPUTS or wanted.labels):
        return source
    logger.warning(f"{source.reference} has a head for {_purpose(held)}. This run starts a new head.")
    network = OUTPUTS[held.task].partition(".")[0]
    return _Without(source, {name for name in source.shapes if name.startswith(f"{network}.")})


def _purpose(head: TaskHead) -> str:
    if head.task == "extractive_qa":
        return "answering questions"
    if not head.labels:
        return "regression"
    return f"the {'tags' if head.task == 'tag' else 'labels'} {listed(head.labels, 6)}"


class _Without(Pretrained):
    def __init__(self, source: Pretrained, names: Container[str]) -> None:
        self.reference, self.config = source.reference, source.config
        self.tokenizer_path = source.tokenizer_path
        self._source, self._hidden = source, names

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in self._source.shapes.items() if name not in self._hidden}

    def read(self, shardings: Mapping[str, jax.sharding.Sharding]) -> Arrays:
        return self._source.read(shardings)

    @property
    def parts(self) -> dict[str, tuple[int, ...]]:
        return self._source.parts

    def merged(self, *, but: Collection[str] = ()) -> Pretrained:
        return _Without(self._source.merged(but=but), self._hidden)

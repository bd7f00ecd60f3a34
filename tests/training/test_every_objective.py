"""A registered objective is covered here with no further work. A task needs only a writer of its examples."""

import shutil

import numpy as np
import pytest

from t5x_lite import train
from t5x_lite.objectives import OBJECTIVES
from tests.labelled import WRITERS
from tests.runs import assert_same_run, losses_of, small

PRESETS = {"encoder": "bert:tiny", "decoder": "gpt2:tiny", "encoder_decoder": "t5:tiny"}
REQUIRED_KEYS = {"mixture": {"objective__parts": [{"name": "mlm"}, {"name": "mlm", "whole_words": True}]}}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(OBJECTIVES.classes.keys() - {"distillation"}))  # that needs a teacher
def test_it_resumes_exactly_and_gives_the_same_losses_on_another_mesh(name, text_file, tmp_path):
    preset = PRESETS[OBJECTIVES.classes[name].layouts[0]]
    keys = {"text": text_file, "objective__name": name, "train__batch_size": 8, **REQUIRED_KEYS.get(name, {})}
    if name in WRITERS:
        keys |= {"data__train": str(WRITERS[name](tmp_path)), "data__held_out": 0.1}
    train(small(preset, **keys), tmp_path / "alone")
    for copy in ("resumed", "sharded"):
        shutil.copytree(tmp_path / "alone", tmp_path / copy, ignore=shutil.ignore_patterns("4", "6"))

    train(small(preset, **keys), tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "alone")

    sharded = {"mesh__data": 2, "mesh__fsdp": 2, "mesh__tensor": 2, "train__microbatches": 2}
    train(small(preset, **keys, **sharded), tmp_path / "sharded")
    ours, theirs = ([loss for _, _, loss in losses_of(tmp_path / run)] for run in ("sharded", "alone"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)

"""Pins what each shipped config sets. Users resume with the same command, so an edit would refuse their run."""

import hashlib
import json
from pathlib import Path

import pytest

from t5x_lite.config.files import read_config, shipped_configs, sizes
from t5x_lite.config.layers import flatten, stack
from t5x_lite.config.validate import fields_by_key
from t5x_lite.data.labelled.glue import GLUE
from t5x_lite.scaling.sweeps.settings import SweepSettings
from t5x_lite.training.experiment import Experiment
from tests.pinned.pins import assert_pinned

# Execution keys that a resume or a sweep compares all the same, most of them by the content that they name.
COMPARED = {
    "init_from",
    "fork_from",
    "tokenizer.path",
    "data.train",
    "data.eval",
    "data.clean.block_list",
    "eval.max_examples",
}
KEYS = [*fields_by_key(Experiment), *fields_by_key(SweepSettings, "sweep.")]
FREE = {name for name, field in KEYS if field.metadata.get("execution")} - COMPARED


def digest(config):
    """Of the keys that it sets itself, so that a new key with a default changes nothing."""
    keys = flatten(stack([config]))
    kept = {name: keys[name] for name in keys if FREE.isdisjoint([name, ".".join(name.split(".")[:2])])}
    same_numbers = json.loads(json.dumps(kept), parse_int=float)  # 1e6 is 1_000_000
    return hashlib.sha256(json.dumps(same_numbers, sort_keys=True).encode()).hexdigest()[:8]


def references():
    for name, file in shipped_configs().items():
        yield name
        yield from (f"{name}:{argument}" for argument in (GLUE if name == "finetune/glue" else sizes(file)))


def test_the_shipped_configs_hold_what_is_pinned():
    assert_pinned(
        (f"{reference} {digest(read_config(reference))}" for reference in references()),
        Path(__file__).with_name("configs.txt"),
        if_changed="runs of these configs would no longer resume: add a new preset and leave the old one",
    )


@pytest.mark.parametrize(
    ("edit", "counts"),
    [
        ({"train": {"steps": 1001}}, True),
        ({"optimizer": {"beta2": 0.95}}, True),
        ({"tokenizer": {"path": "another"}}, True),
        ({"sweep": {"grid": {"seed": [0, 1]}}}, True),
        ({"train": {"steps": 1e3}}, False),
        ({"train": {"log_every": 5, "xla_flags": {"a_flag": True}}}, False),
        ({"sweep": {"launcher": "gpus"}}, False),
    ],
)
def test_a_digest_follows_only_what_a_resume_compares(edit, counts):
    config = {"train": {"steps": 1000}}
    assert (digest(stack([config, edit])) != digest(config)) == counts

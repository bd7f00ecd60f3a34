"""Models of ours with random weights, and edits to the folders that they export as."""

import functools
import json

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import NamedSharding, PartitionSpec

from t5x_lite.config.validate import to_tree
from t5x_lite.experiment.configure import load_config
from t5x_lite.objectives.base import networks_of
from t5x_lite.parallel.mesh import MeshSettings
from t5x_lite.pretrained.base import Pretrained

SMALL = {"model.d_model": 32, "model.num_heads": 4, "model.mlp_dim": 128, "data.length": 32}
TAG = ("name", "tag"), ("labels", ("O", "B-PLACE", "I-PLACE", "B-NAME", "I-NAME"))
ANSWER = (("name", "extractive_qa"),)


@functools.cache
def experiment_of(preset, task=(), **model_keys):
    """`task` is the keys of another objective, as pairs."""
    keys = SMALL | {f"model.{name}": value for name, value in model_keys.items()}
    objective = {f"objective.{name}": value for name, value in task}
    return load_config(preset, overrides=keys | objective)


def classify(activation, labels=("no", "maybe", "<b>yes</b>")):
    return (
        ("name", "classify"),
        ("labels", labels),
        ("regression", not labels),
        ("head_activation", activation),
    )


class RandomModel(Pretrained):
    """A shrunken preset, held in memory. Every weight differs from every other, norms and biases too."""

    def __init__(self, preset, tokenizer_folder, vocab_size, experiment=None, **model_keys):
        experiment = (experiment or experiment_of(preset, **model_keys)).fitted_to(vocab_size)
        self.reference, self.tokenizer_path = preset, str(tokenizer_folder)
        self.config = to_tree(experiment)
        self.weights = networks_of(experiment.objective, experiment.model).weights
        rng = np.random.default_rng(0)
        self.arrays = {
            name: rng.normal(weight.start.mean, 0.2, weight.shape).astype(np.float32)
            for name, weight in self.weights.items()
        }

    @property
    def folder(self):
        return self.tokenizer_path

    @property
    def shapes(self):
        return {name: array.shape for name, array in self.arrays.items()}

    def read(self, shardings):
        return {name: jax.device_put(self.arrays[name], sharding) for name, sharding in shardings.items()}


def arrays_of(model):
    device = NamedSharding(MeshSettings(data=1).build(), PartitionSpec())
    return jax.device_get(model.read(dict.fromkeys(model.shapes, device)))


def assert_same_arrays(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name)


def edit_config(folder, **options):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def read_tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def write_tensors(folder, tensors):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

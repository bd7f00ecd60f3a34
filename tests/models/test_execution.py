"""How layers are run never changes what they compute, and any mix of the model's keys trains."""

import functools
import random
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5x_lite.models.depth import run_layers
from t5x_lite.models.inputs import Inputs
from t5x_lite.models.positions import POSITIONS
from t5x_lite.models.settings import ModelSettings
from tests.models.small import (
    LAYOUTS,
    assert_trees_close,
    quick_jit,
    random_ids,
    small_network,
    small_settings,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

HINTS = typing.get_type_hints(ModelSettings)
REMAT = typing.get_args(HINTS["remat"])
STACKS = {
    "banded": {
        "layout": "decoder",
        "num_layers": 3,
        "attention": "banded",
        "window": 2,
        "full_attention_every": 2,
    },
    "shared": {"layout": "encoder", "num_layers": 2, "share_layers": True},
    "crossed": {"layout": "encoder_decoder", "num_decoder_layers": 2, "positions": "relative"},
}


@functools.cache
def loss_and_gradients(**keys):
    networks, weights = small_network(**{"dropout": 0.1} | keys)
    ids, seeds = random_ids(2, 6), np.array([3, 4], np.uint32)
    inputs = Inputs(ids, lengths=np.array([6, 4]), types=ids % 2)

    def loss(weights):
        model = networks.bind(weights)["model"]
        hidden = model(inputs, Inputs(ids[::-1]) if keys["layout"] == "encoder_decoder" else None, seeds)
        return model.head.loss(hidden, random_ids(2, 6, seed=1), np.ones((2, 6), np.float32))[0]

    return jax.device_get(quick_jit(jax.value_and_grad(loss))(weights))


@pytest.mark.parametrize(
    ("stack", "scan", "remat"),
    [
        ("banded", True, "attention"),
        *(slow("shared", True, remat) for remat in REMAT),
        slow("shared", False, "full"),
        slow("banded", False, "matmuls"),
        slow("crossed", True, "qkv"),
    ],
)
def test_scanning_and_remat_change_no_gradient(stack, scan, remat):
    plain = loss_and_gradients(**STACKS[stack])
    assert_trees_close(loss_and_gradients(**STACKS[stack], scan_layers=scan, remat=remat), plain, 1e-4)


@pytest.mark.parametrize(
    ("scan", "share", "depth"), [(False, False, 4), (True, False, 7), (True, True, 7), (True, False, 2)]
)
def test_each_layer_runs_once_with_its_own_weights_index_and_band(scan, share, depth):
    settings = small_settings(
        attention="banded", window=5, full_attention_every=3, scan_layers=scan, share_layers=share
    )

    def record(layer, rows, index, window):
        return jnp.concatenate([rows[1:], jnp.array([[layer["weight"], index, window or 0]], jnp.float32)])

    layers = {"weight": 10 + np.arange(1 if share else depth, dtype=np.float32)}
    rows = quick_jit(lambda: run_layers(record, layers, jnp.zeros((depth, 3)), depth, settings))()
    assert rows.tolist() == [[10 if share else 10 + i, i, 5 if i % 3 else 0] for i in range(depth)]


def random_keys(seed):
    rng = random.Random(seed)
    choices = {name: (False, True) for name, kind in HINTS.items() if kind is bool and name != "pooler"}
    choices |= {name: typing.get_args(HINTS[name]) for name in ("activation", "norm", "norm_place")}
    choices |= {
        "attention": ("full", "banded"),
        "num_kv_heads": (None, 1),
        "head_dim": (None, 8),
        "window": (2, 4),
        "rotary_fraction": (0.5, 1),
        "embedding_dim": (None, 6),
        "token_types": (0, 2),
        "loss_chunks": (None, 3),
        "dtype": ("float32", "bfloat16"),
        "scan_layers": (False, True),
        "remat": REMAT,
    }
    keys = {name: rng.choice(values) for name, values in choices.items()}
    keys["output_transform"] |= keys["embedding_dim"] is not None and keys["tie_embeddings"]
    keys["wide_output"] &= keys["output_transform"]
    schemes = list(POSITIONS.classes)
    return keys | {"layout": LAYOUTS[seed % 3], "positions": schemes[(seed + seed // 6) % len(schemes)]}


@pytest.mark.parametrize("seed", [seed if seed == 3 else slow(seed) for seed in range(7)])
def test_any_mix_of_keys_gives_every_weight_a_finite_gradient(seed):
    loss, gradients = loss_and_gradients(**random_keys(seed))
    assert np.isfinite(loss)
    for name, gradient in gradients.items():
        assert np.isfinite(gradient).all(), name
        # A bias on every key shifts a query's logits all alike, which the softmax ignores.
        assert gradient.any() or name.endswith(("key.bias", "key_norm.bias")), name

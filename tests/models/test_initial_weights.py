import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from t5x_lite.config.files import shipped_configs, sizes
from t5x_lite.experiment.configure import load_config
from t5x_lite.models.attention import Attention
from t5x_lite.models.networks import Networks, Weight
from t5x_lite.models.params import Normal
from t5x_lite.models.stack import Inputs
from t5x_lite.models.transformer import model_alone
from t5x_lite.objectives.base import Setup, Step, networks_of
from t5x_lite.objectives.batches import TrainingBatches
from t5x_lite.parallel.mesh import MeshSettings
from t5x_lite.tokenizers.vocabulary import Vocabulary
from tests.models.small import quick_jit, small_settings

FAMILIES = [name for name, file in shipped_configs().items() if file.parent.name == "models"]


def first_loss(preset, overrides):
    experiment = load_config(preset, overrides={"data.length": 32, **overrides}).fitted_to(4000)
    objective, setup = experiment.objective, Setup(experiment.model, Vocabulary.synthetic(4000, 100), 32)
    networks, rng = networks_of(objective, experiment.model), np.random.default_rng(0)
    weights = {
        name: weight.start.mean + weight.start.std * rng.standard_normal(weight.shape, np.float32)
        for name, weight in networks.weights.items()
    }

    def losses(weights, batch):
        step = Step(jnp.int32(0), batch["seed"], training=False)
        return objective.loss(networks.bind(weights), batch, step)["token"].losses

    batch = TrainingBatches(objective, setup, 0, corpus=None).batch(range(16))
    return np.average(quick_jit(losses)(weights, batch), weights=batch["token_weights"])


@pytest.mark.exhaustive(but=["t5_1_1", "bert", "gpt2", "modern_decoder"])
@pytest.mark.slow(but=["t5_1_1"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_loss_is_near_that_of_a_uniform_guess(family):
    assert first_loss(f"{family}:tiny", {}) == pytest.approx(math.log(4000), abs=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [{}, {"model.scale_output": False}, {"model.scale_output": False, "model.tie_embeddings": False}],
)
def test_so_it_is_at_t5s_real_width_with_each_kind_of_head(overrides):
    overrides = overrides | {"model.scan_layers": True}
    assert first_loss("t5:small", overrides) == pytest.approx(math.log(4000), abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_no_size_starts_with_logits_wide_enough_to_add_1_to_that_loss(family):
    """Normal logits add half their variance, and the head's input comes from a norm."""
    for size in sizes(shipped_configs()[family]):
        model = load_config(f"{family}:{size}").fitted_to(4000).model
        table = model_alone(model).weights[f"model.{'embedding' if model.tie_embeddings else 'head'}.table"]
        assert table.start.std**2 * (1 if model.scale_output else table.shape[1]) / 2 < 1, size


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize("scale_attention", [False, True])
def test_attention_logits_start_at_unit_scale(qk_norm, scale_attention):
    settings = small_settings(d_model=64, init="fan_in", qk_norm=qk_norm, scale_attention=scale_attention)
    networks, rng = (
        Networks(lambda rngs: {"attention": Attention(settings, rngs=rngs)}),
        np.random.default_rng(0),
    )
    weights = {
        name: rng.normal(w.start.mean, w.start.std, w.shape).astype("f")
        for name, w in networks.weights.items()
    }
    attention, x = networks.bind(weights)["attention"], rng.standard_normal((200, 64), "f")
    query, key = attention.query(x)[:, :32], attention.key(x)[:, :32]
    if qk_norm:
        query, key = attention.query_norm(query), attention.key_norm(key)
    assert np.std(query @ key.T) * (32**-0.5 if scale_attention else 1) == pytest.approx(1, abs=0.2)


def test_draws_have_their_scale_and_differ_by_seed_name_and_layer():
    weight = Weight("up", (2, 40, 50), ("layers", None, None), "matrix", start=Normal(0.5))
    up, down, reseeded = quick_jit(
        lambda: [weight.draw(0), replace(weight, name="down").draw(0), weight.draw(1)]
    )()
    layers = np.concatenate([up, down, reseeded]).reshape(6, -1)
    assert layers.std(axis=1) == pytest.approx(0.5, rel=0.06)
    assert np.corrcoef(layers) == pytest.approx(np.eye(6), abs=0.08)


def test_gpt2s_scheme_shrinks_only_what_writes_to_the_residual_stream():
    weights = model_alone(small_settings(init="depth_scaled", num_layers=8)).weights
    scales = {name: weight.start.std for name, weight in weights.items() if weight.start.std not in (0, 0.02)}
    assert scales == {
        "model.decoder.layers.attention.output.kernel": 0.005,
        "model.decoder.layers.mlp.down.kernel": 0.005,
    }


def primed(**keys):
    settings = small_settings(layout="encoder_decoder", positions="relative", primed_attention=True, **keys)
    return model_alone(settings)


def test_primed_relative_bias_fades_with_distance_fastest_in_the_first_head():
    networks, distances = primed(), np.arange(-5, 6)
    model = networks.bind({name: np.array(weight.start.mean) for name, weight in networks.weights.items()})[
        "model"
    ]
    fading = -np.outer([1, 1 / 16], abs(distances))
    np.testing.assert_allclose(model.encoder.positions.bias(distances), fading)
    np.testing.assert_allclose(model.decoder.positions.bias(distances[:6]), fading[:, :6])


def test_primed_cross_attention_gives_a_token_like_the_query_a_logit_of_6():
    weights, x = primed(d_model=128).weights, np.random.default_rng(0).standard_normal((200, 128))
    names = [f"model.decoder.layers.cross_attention.{part}.kernel" for part in ("query", "key")]
    query, key = (x @ np.asarray(weights[name].draw(0))[0, :, :64] for name in names)
    logits = query @ key.T / 8
    assert (np.diag(logits).mean(), np.roll(logits, 1, 0).diagonal().mean()) == pytest.approx((6, 0), abs=0.4)


def test_a_small_weight_gets_the_numbers_that_a_draw_of_its_own_shape_gives():
    weight = Weight("up", (3, 10, 8), ("layers", "embed", "mlp"), "matrix", start=Normal(0.5))
    mesh = MeshSettings(data=1, fsdp=2, tensor=2).build()
    np.testing.assert_array_equal(weight.draw(7, weight.sharding(mesh)), weight.draw(7))


@pytest.mark.parametrize(
    ("preset", "name", "std"),
    [
        ("t5:base", "encoder.positions.table", 0.2132),  # T5X
        ("switch:base_8", "encoder.layers.attention.value.kernel", 0.01141),  # Flaxformer
        ("transformer:base", "encoder.layers.mlp.up.kernel", 0.02795),  # Tensor2Tensor
        ("gpt2:small", "decoder.positions.table", 0.01),
        ("llama:1b", "decoder.layers.mlp.down.kernel", 0.001004),  # TinyLlama
        ("pythia:70m", "decoder.layers.attention.output.kernel", 0.01473),  # GPT-NeoX
    ],
)
def test_a_preset_starts_as_its_authors_code_does(preset, name, std):
    weights = model_alone(load_config(preset).fitted_to(4000).model).weights
    assert weights[f"model.{name}"].start.std == pytest.approx(std, rel=1e-3)


@pytest.mark.parametrize(
    "keys",
    [{}, {"scale_embeddings": True}, {"embedding_dim": 64, "tie_embeddings": False, "num_kv_heads": 2}],
)
def test_a_primed_encoder_with_learned_positions_starts_with_a_head_on_each_neighbour(keys):
    shape = {"d_model": 128, "num_heads": 4, "head_dim": 32, "max_positions": 512, "token_types": 2}
    settings = small_settings(
        layout="encoder", positions="learned", embedding_norm=True, primed_attention=True, **shape | keys
    )
    networks = model_alone(settings)
    weights = {name: weight.draw(0) for name, weight in networks.weights.items()}

    def first_input(weights, ids):
        model, inputs = networks.bind(weights)["model"], Inputs(ids)
        return model.encoder.enter(model.embed(inputs), inputs, inputs.positions(), None)

    x = np.asarray(quick_jit(first_input)(weights, np.random.default_rng(0).integers(5, 30, (2, 512))))
    query, key = (
        (x @ np.asarray(weights[f"model.encoder.layers.attention.{part}.kernel"])[0]).reshape(2, 512, -1, 32)
        for part in ("query", "key")
    )
    logits = np.einsum("bqhd,bkhd->hbqk", query, key.repeat(4 // key.shape[2], axis=2))
    offsets = (logits.argmax(-1) - np.arange(512))[..., 1:-1]
    assert (offsets[0] == -1).mean() > 0.8
    assert (offsets[1] == 1).mean() > 0.8
    assert (abs(offsets[2:]) == 1).mean() < 0.2

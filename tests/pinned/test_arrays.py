"""Pins the names and shapes of a checkpoint's arrays, which come from attributes of our modules and of Optax's states.

In `arrays.txt`, a line `CASE` or `CASE like EARLIER` is followed by the arrays that it adds (+) and lacks (-).
`L` is `model.num_layers`, and an array is float32 unless its line says otherwise.
"""

import functools
from pathlib import Path

import numpy as np

from t5x_lite.config.files import shipped_configs, sizes
from t5x_lite.experiment.configure import load_config
from t5x_lite.models.parts import ATTENTIONS, BLOCKS, POSITIONS, STACKS
from t5x_lite.objectives.base import networks_of
from t5x_lite.optimizers import OPTIMIZERS
from t5x_lite.training.state import StateLayout
from tests.pinned.pins import HOW_TO_PIN, is_pinning, read_lines, write_lines

PINNED = Path(__file__).with_name("arrays.txt")

TABLES = {"attention": ATTENTIONS, "block": BLOCKS, "positions": POSITIONS, "stack": STACKS}

# The same for all, so that presets share lines.
SIZES = {"model.d_model": 128, "model.num_heads": 4, "model.mlp_dim": 512, "data.length": 64, "mesh.data": 1}
VOCABULARY = 1024

CLASSICS = ("bert:tiny", "gpt2:tiny", "t5:tiny")  # first, so that the others are told by how they differ

# What no `:tiny` preset builds.
VARIANTS = [
    ("bert:tiny", {"objective.name": "classify", "objective.head_activation": "tanh"}),
    ("distilbert:tiny", {"objective.name": "classify"}),
    ("gpt2:tiny", {"objective.name": "classify"}),
    ("t5:tiny", {"objective.name": "classify"}),
    ("t5:tiny", {"objective.name": "text_to_text"}),
    ("bert:tiny", {"objective.name": "tag"}),
    ("bert:tiny", {"objective.name": "extractive_qa"}),
    ("electra:tiny", {"objective.generator_size": 1.0}),
    ("gpt2:tiny", {"model.positions": "alibi", "model.attention": "dilated", "model.window": 8}),
    ("gpt2:tiny", {"model.qk_norm": True}),
    ("gpt2:tiny", {"model.primed_attention": True}),
    ("deberta:tiny", {"model.distance_norm": True}),
    ("gpt2:tiny", {"model.lora_rank": 8}),
    ("gpt2:tiny", {"model.adapter_width": 8}),
    ("gpt2:tiny", {"model.prompt_tokens": 8}),
    ("t5:tiny", {"model.prompt_tokens": 8}),
    ("gpt2:tiny", {"model.weight_bits": 8, "model.lora_rank": 8}),
    ("gpt2:tiny", {"model.weight_bits": 4, "model.lora_rank": 8}),
    ("gpt2:tiny", {"model.weight_rank": 8}),
    ("gpt2:tiny", {"model.weight_rank": 32, "model.weight_bits": 4, "model.lora_rank": 8}),
]
# A student that is narrower than its teacher learns a projection of its hidden states.
WIDER_TEACHER = {
    "objective.name": "distillation",
    "objective.hidden_weight": 1,
    "objective.teacher": "unopened",
    "objective.teacher_config": {
        "reference": "unopened",
        "tokenizer": "unopened",
        "model": {"d_model": 256, "num_layers": 2, "vocab_size": VOCABULARY, "max_positions": 64},
    },
}
# Optimizers treat these in different ways.
WEIGHTS_WITH_SLOTS = ("mlp.up.kernel", "mlp.up.bias", "embedding.table", "positions.table")


@functools.cache
def experiments():
    presets = [
        f"{name}:tiny"
        for name, file in shipped_configs().items()
        if "/" not in name and "tiny" in sizes(file)
    ]
    cases = {preset: (preset, {}) for preset in [*CLASSICS, *presets]}
    for preset, keys in VARIANTS:
        cases[" ".join([preset, *(f"{name}={value}" for name, value in keys.items())])] = preset, keys
    cases["gpt2:tiny with a wider teacher"] = "gpt2:tiny", WIDER_TEACHER
    return {
        case: load_config(preset, overrides=SIZES | keys).fitted_to(VOCABULARY)
        for case, (preset, keys) in cases.items()
    }


def weights_of(experiment):
    return networks_of(experiment.objective, experiment.model).weights


def slots_of(optimizer):
    experiment = experiments()["gpt2:tiny"]
    weights = {
        name: each for name, each in weights_of(experiment).items() if name.endswith(WEIGHTS_WITH_SLOTS)
    }
    return StateLayout(
        weights, experiment.objective, optimizer, experiment.mesh.build()
    ).abstract.flat_optimizer_state


def described(arrays, layers=None):
    lines = set()
    for name, array in arrays.items():
        shape = str(list(array.shape))
        if ".layers." in name:
            shape = shape.replace(f"[{layers},", "[L,")
        lines.add(f"{name} {shape} {np.dtype(array.dtype)}".removesuffix(" float32"))
    return lines


def read_pins():
    cases = {}
    for line in filter(None, read_lines(PINNED)):
        if line.startswith("  "):
            arrays = cases[next(reversed(cases))]
            {"+": arrays.add, "-": arrays.remove}[line[2]](line[4:])
        else:
            case, _, earlier = line.partition(" like ")
            cases[case] = set(cases[earlier] if earlier else ())
    return cases


def pin(case, arrays):
    """Appends it, as its difference from the case that is most like it."""
    earlier = {"": set()} | {f" like {name}": each for name, each in read_pins().items()}
    like = min(earlier, key=lambda name: len(earlier[name] ^ arrays))
    changes = [f"  {'+' if line in arrays else '-'} {line}" for line in sorted(earlier[like] ^ arrays)]
    write_lines(PINNED, [*read_lines(PINNED), case + like, *changes])


def test_the_stored_arrays_are_those_pinned():
    found = {
        case: described(weights_of(experiment), experiment.model.num_layers)
        for case, experiment in experiments().items()
    }
    found |= {f"slots of {name}": described(slots_of(cls())) for name, cls in OPTIMIZERS.classes.items()}
    pins = read_pins()
    changed = {
        case: sorted(arrays ^ found.get(case, set()))
        for case, arrays in pins.items()
        if arrays != found.get(case)
    }
    assert changed == {}, (
        "stored checkpoints would not load: keep the old names and shapes, or add a migration"
    )
    new = [case for case in found if case not in pins]
    if is_pinning():
        for case in new:
            pin(case, found[case])
    else:
        assert new == [], HOW_TO_PIN


def test_every_part_of_a_model_is_in_a_case():
    parts = {(key, name) for key, table in TABLES.items() for name in table.classes}
    built = {(key, getattr(experiment.model, key)) for experiment in experiments().values() for key in TABLES}
    assert sorted(parts - built) == [], "add a line to VARIANTS"

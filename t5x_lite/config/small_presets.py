"""What the presets of the small encoders share."""

from typing import Any

from t5x_lite.config.files import read_config
from t5x_lite.config.layers import stack

# Over `bert:tiny`. A post-norm encoder sits long on MLM's plateau: short rows, many masks and Muon get it off.
QUICK: dict[str, Any] = {
    "model": {"d_model": 64, "mlp_dim": 128, "init_std": 0.1},
    "objective": {"name": "mlm", "mask_rate": 0.25},
    "data": {"length": 16},
    "train": {"batch_size": 64, "steps": 1000},
    "optimizer": {"name": "muon", "learning_rate": 1e-2, "schedule": "stable_decay", "warmup_steps": 50},
}


def published_teacher(config: str) -> dict[str, Any]:
    """The objective's keys for the model that a preset's tokenizer comes from. Planning then downloads nothing."""
    tree = stack([read_config(config)])
    name, model = tree["tokenizer"]["path"], tree["model"] | {"vocab_size": tree["tokenizer"]["vocab_size"]}
    return {"teacher": name, "teacher_config": {"reference": name, "model": model, "tokenizer": name}}

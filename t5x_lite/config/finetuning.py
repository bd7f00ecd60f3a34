"""What the shipped fine-tuning configs share."""

from typing import Any

# Devlin et al.'s recipe. Every key of the optimizer that pretraining may have set is set again here.
FINETUNE: dict[str, Any] = {
    "data": {"length": 128, "held_out": 0.1},
    "train": {"epochs": 3, "batch_size": 8, "microbatches": 1},
    "optimizer": {
        "name": "adamw",
        "learning_rate": 3e-5,
        "beta1": 0.9,
        "beta2": 0.999,
        "epsilon": 1e-8,
        "schedule": "linear",
        "warmup_share": 0.1,
        "warmup_from": 0.0,
        "decay_to": 0.0,
        "weight_decay": 0.01,
        "clip_norm": 1.0,
    },
    "eval": {"every": None, "best": "score"},
    "checkpoint": {"keep": 1},
}

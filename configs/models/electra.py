"""ELECTRA (Clark et al. 2020): BERT's network, trained to find the tokens that a small generator replaced.

t5x-lite train --config electra:tiny --workdir runs/electra
t5x-lite train --config electra:base --config data/wikipedia --workdir runs/electra-base
"""

from ml_collections import ConfigDict

from t5x_lite import preset

FAMILY = {"model": {"pooler": False}, "objective": {"name": "replaced_token_detection"}}

# The detector has a plateau of its own, which lasts until its heads read neighbouring tokens. Structured init
# ends it. At the paper's weight of 50, the noise of detection keeps the shared embeddings from learning.
TINY = {
    "model": {"primed_attention": True},
    "objective": {"generator_size": 0.5, "detection_weight": 5.0, "mask_rate": 0.25},
    "data": {"length": 32},
    "train": {"batch_size": 32, "steps": 2000},
    "optimizer": {"name": "muon", "learning_rate": 3e-3, "schedule": "stable_decay", "decay_share": 0.8},
}


def _recipe(learning_rate: float, steps: int, batch_size: int) -> dict[str, dict[str, float]]:
    return {
        "train": {"steps": steps, "batch_size": batch_size},
        "optimizer": {"learning_rate": learning_rate},
    }


SIZES = {
    "tiny": ["bert:tiny", FAMILY, TINY],
    "small": ["bert:small", FAMILY, _recipe(5e-4, 1_000_000, 128), {"data": {"length": 128}}],
    "base": ["bert:base", FAMILY, _recipe(2e-4, 766_000, 256), {"objective": {"generator_size": 1 / 3}}],
    "large": ["bert:large", FAMILY, _recipe(2e-4, 400_000, 2048), {"objective": {"mask_rate": 0.25}}],
}


def get_config(size: str = "base") -> ConfigDict:
    return preset(*SIZES[size])

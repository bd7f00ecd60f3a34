"""ALBERT (Lan et al. 2020): one shared layer over narrow embeddings, trained on MLM and sentence order.

t5x-lite train --config albert:tiny --workdir runs/albert
t5x-lite train --config albert:base --config data/wikipedia --config.train.microbatches=2 \
    --workdir runs/albert-base

The paper masks runs of up to three words, and here words are masked one by one.
"""

from ml_collections import ConfigDict

from t5x_lite import preset, shape

FAMILY = {
    "model": {"share_layers": True, "activation": "gelu_tanh", "dropout": 0.0},
    "objective": {"name": "mlm_sop", "whole_words": True},
    "tokenizer": {"kind": "unigram", "lowercase": True},
}

FULL_SIZE = {
    "model": {"embedding_dim": 128},
    "tokenizer": {"path": "albert/albert-base-v2", "vocab_size": 30000},
    "train": {"steps": 125_000, "batch_size": 4096},
    "optimizer": {
        "name": "lamb",
        "learning_rate": 0.00176,
        "schedule": "linear",
        "warmup_steps": 3125,
        "epsilon": 1e-6,
        "weight_decay": 0.01,
    },
}

# A row must hold two whole sentences to have an order. Structured init gets rows that long off MLM's plateau.
TINY = {
    "model": {"embedding_dim": 64, "primed_attention": True},
    "data": {"length": 128},
    "train": {"steps": 1000},
    "optimizer": {"name": "muon", "learning_rate": 3e-3, "schedule": "stable_decay", "decay_share": 0.8},
}

SIZES = {
    "tiny": ["bert:tiny", TINY],
    "base": ["bert:base", FULL_SIZE],
    "large": ["bert:base", FULL_SIZE, shape(24, 1024, 16)],
    "xlarge": ["bert:base", FULL_SIZE, shape(24, 2048, 32)],
    "xxlarge": ["bert:base", FULL_SIZE, shape(12, 4096, 64)],
}


def get_config(size: str = "base") -> ConfigDict:
    return preset(*SIZES[size], FAMILY)

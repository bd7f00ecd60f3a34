"""Adapters (Houlsby et al. 2019): freezes the model, and trains a bottleneck of 64 after each sublayer.

t5x-lite train --config finetune/classify --config finetune/adapters --config.init_from=MODEL \
    --config.data.train=train.tsv --workdir runs/adapters

It goes after the task's config, whose learning rate it raises.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"model": {"adapter_width": 64}, "optimizer": {"name": "adamw", "learning_rate": 5e-4}})

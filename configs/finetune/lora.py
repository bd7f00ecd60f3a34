"""LoRA (Hu et al. 2021): freezes the model, and trains an update of rank 8 to each projection of its layers.

t5x-lite train --config finetune/classify --config finetune/lora --config.init_from=MODEL \
    --config.data.train=train.tsv --workdir runs/lora

It goes after the task's config, whose learning rate it raises. `export` merges the updates.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"model": {"lora_rank": 8}, "optimizer": {"name": "adamw", "learning_rate": 5e-4}})

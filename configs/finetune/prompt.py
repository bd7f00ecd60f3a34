"""Prompt tuning (Lester et al. 2021): freezes the model, and trains 8 vectors that stand before each text.

t5x-lite train --config finetune/classify --config finetune/prompt --config.init_from=MODEL \
    --config.data.train=train.tsv --workdir runs/prompt

It goes after the task's config, whose learning rate it raises. The paper trains T5, whose token vectors are far
larger than BERT's or GPT's, at 0.3.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"model": {"prompt_tokens": 8}, "optimizer": {"name": "adamw", "learning_rate": 3e-3}})

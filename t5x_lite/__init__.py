"""Pretrain BERT, GPT and T5 models with JAX.

The names below are the whole public Python API. Each is imported on first use, to keep `--help` quick.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "load_config": "training.configure",
    "train": "api",
    "load_model": "api",
    "Model": "api",
    "fit": "scaling.fitting.fit",
    "InputError": "errors",
    "RunError": "errors",
    # For writing a preset, an objective, an optimizer or a source of text
    "preset": "config.presets",
    "key": "config.keys",
    "Objective": "objectives.base",
    "Setup": "objectives.base",
    "Draw": "objectives.base",
    "Needs": "objectives.base",
    "Step": "objectives.base",
    "Term": "objectives.base",
    "WindowSpec": "data.window",
    "Optimizer": "training.optimizers.base",
    "Source": "data.sources.custom",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

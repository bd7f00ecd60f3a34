"""Kinds of stack. A new one is a subclass of `Stack` in its own file, and a line in this table."""

from t5x_lite.config.registry import Registry
from t5x_lite.models.stacks.base import Stack
from t5x_lite.models.stacks.hourglass import Hourglass
from t5x_lite.models.stacks.trigram import TrigramStack

STACKS: Registry[Stack] = Registry(
    "stack",
    Stack,
    {
        "plain": Stack,
        "hourglass": Hourglass,
        "trigram": TrigramStack,
    },
)

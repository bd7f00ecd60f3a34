"""Kinds of layer. A new one is a subclass of `Block` in its own file, and a line in this table."""

from t5x_lite.config.registry import Registry
from t5x_lite.models.blocks.base import Block
from t5x_lite.models.blocks.bottleneck import BottleneckBlock
from t5x_lite.models.blocks.grouped import GroupedBlock

BLOCKS: Registry[Block] = Registry(
    "block",
    Block,
    {
        "plain": Block,
        "bottleneck": BottleneckBlock,
        "grouped": GroupedBlock,
    },
)

"""Initial values that already do what a model otherwise takes thousands of steps to find.

To fill in a span, a decoder must find its sentinel in the encoder's output, and that place must have read its
neighbours. From random weights neither half pays until the other exists, so the loss sits on a long plateau.
"""

from dataclasses import replace

import jax
import numpy as np

from t5x_lite.models.positions.relative import Relative
from t5x_lite.models.stacks.base import Stack
from t5x_lite.models.weights import Weight

_LOGIT_OF_A_MATCH = 6.0
_SLOPES = (1, 1 / 16)  # lost for each bucket of distance, in the first head and the last


def prime(stack: Stack) -> None:
    """Relative bias starts out favouring near tokens, and cross-attention tokens like the query's own."""
    settings = stack.settings
    if isinstance(stack.positions, Relative):
        buckets = settings.relative_buckets
        distance = np.arange(buckets) % (buckets if stack.causal else buckets // 2)
        nearby = -np.outer(distance, np.geomspace(*_SLOPES, settings.num_heads)).astype(np.float32)
        stack.positions = jax.tree.map(lambda table: replace(table, mean=nearby, std=0.0), stack.positions)

    if (cross := stack.layers.cross_attention) is not None:
        std = (_LOGIT_OF_A_MATCH / (settings.head_width * settings.d_model * settings.attention_scale)) ** 0.5

        def matched(weight: Weight) -> Weight:
            is_random_matrix = weight.kind == "matrix" and weight.std > 0
            return replace(weight, std=std, drawn_as="matched") if is_random_matrix else weight

        cross.query.kernel, cross.key.kernel = jax.tree.map(matched, (cross.query.kernel, cross.key.kernel))

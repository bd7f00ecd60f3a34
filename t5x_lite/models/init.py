"""How large each weight starts, with µP (Yang et al. 2022) or without it.

µP's multipliers on attention and on the logits are folded into the size of a weight and of its steps. So the
network itself stays an ordinary one, and exports as such.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from t5x_lite.models.params import ModuleT, Normal, transformed, variables
from t5x_lite.models.settings import ModelSettings

_USUAL_HEAD_WIDTH = 64  # where µP's 1 / width on attention logits meets the usual root
_LOGIT_OF_A_MATCH = 6.0
_SLOPES = (1, 1 / 16)  # lost for each bucket of distance, in the first head and the last
_AMPLITUDE = 3.0  # of the sinusoids in learned positions, in units of the token embeddings' scale
_LOGIT_OF_A_NEIGHBOUR = 8.0
_RANDOM_SHARE = 0.25  # of its usual random values, which a kernel with a structured start keeps


def base_std(
    settings: ModelSettings, fan_in: int, fan_out: int | None = None, *, residual: bool = False
) -> float:
    """Returns a projection's scale at µP's base width. A `residual` one writes into the residual stream."""
    if residual and settings.zero_init_outputs and settings.norm_place not in ("sandwich", "output"):
        return 0.0
    if residual and settings.residual_init_std:
        return settings.residual_init_std
    if settings.init in ("fan_in", "glorot"):
        fan = (fan_in + fan_out) / 2 if fan_out and settings.init == "glorot" else fan_in
        return settings.init_gain * (fan / settings.widening) ** -0.5
    if settings.init == "depth_scaled" and residual:
        return settings.init_std * (2 * settings.num_layers) ** -0.5
    return settings.init_std


def embedding_std(settings: ModelSettings) -> float:
    # At unit scale, a table that also makes the logits would start the loss far above ln(vocabulary).
    makes_unscaled_logits = settings.tie_embeddings and not settings.scale_output
    if settings.init == "fan_in" and not (settings.scale_embeddings or makes_unscaled_logits):
        return 1.0
    return base_std(settings, settings.embedding_width)


def relative_bias_std(settings: ModelSettings) -> float:
    """Goes by the mean of the table's two sides, as T5X does. Transformers' is about six times smaller."""
    if settings.init not in ("fan_in", "glorot"):
        return settings.init_std
    return (
        settings.init_gain * (2 / (settings.num_heads / settings.widening + settings.relative_buckets)) ** 0.5
    )


def embedding_multiplier(settings: ModelSettings) -> float:
    return settings.widening**-0.5 if settings.scale_embeddings else 1.0


def query_multiplier(settings: ModelSettings) -> float:
    if settings.mup_base_width is None:
        return 1.0
    return _USUAL_HEAD_WIDTH**0.5 / settings.head_width / settings.attention_scale


def logit_multiplier(settings: ModelSettings) -> float:
    """Returns what is left of µP's 1 / widening once the network's own scalings are counted."""
    applied = settings.widening**-0.5 if settings.scale_output else 1.0
    if settings.tie_embeddings:
        applied *= embedding_multiplier(settings)
    return 1 / settings.widening / applied


def multiplied(module: ModuleT, factor: float) -> ModuleT:
    """Makes a linear module train as it would with its output multiplied by `factor`, and returns it."""
    for _, variable in variables(module) if factor != 1 else ():
        variable.set_raw_value(transformed(variable, lambda value: value * factor))
        multiplier = variable.get_metadata("multiplier", 1.0) * factor
        variable.set_metadata(start=variable.start.scaled(factor), multiplier=multiplier)
    return module


# Structured init, which `model.primed_attention` turns on. To fill in a span, a decoder must find its sentinel in
# the encoder's output, and that place must have read its neighbours. From random weights neither half pays until
# the other exists, so the loss sits on a long plateau.


def nearby_bias(settings: ModelSettings, *, causal: bool) -> Normal:
    """Returns a relative bias that favours near tokens."""
    buckets = settings.relative_buckets
    distance = np.arange(buckets) % (buckets if causal else buckets // 2)
    bias = -np.outer(distance, np.geomspace(*_SLOPES, settings.num_heads)).astype(np.float32)
    return Normal(mean=_as_mean(bias))


def match_kernels(query: Any, key: Any, settings: ModelSettings) -> None:
    """Starts two kernels equal, so that attention favours the tokens that are like the query's own."""
    std = (_LOGIT_OF_A_MATCH / (settings.head_width * settings.d_model * settings.attention_scale)) ** 0.5
    factor = std / key.start.std
    key.set_raw_value(transformed(key, lambda value: value * factor))
    if query.shape == key.shape:
        query.set_raw_value(transformed(query, lambda _: jnp.copy(key[...])))
    for kernel in (query, key):
        kernel.set_metadata(start=Normal(std, drawn_as="matched"))


# An encoder with learned positions has a plateau of the same kind. A head gains nothing from reading a neighbour
# until the positions say who that is, and they learn nothing until a head reads them. So the positions start as
# sinusoids, and some heads start with the rotation that turns one position's sinusoids into its neighbour's.


def starts_with_sinusoids(settings: ModelSettings) -> bool:
    return settings.primed_attention and settings.layout == "encoder" and settings.positions == "learned"


def sinusoidal_start(settings: ModelSettings, shape: tuple[int, int], std: float) -> Normal:
    """Returns learned positions whose first features are pairs of a cosine and a sine."""
    angles = np.outer(np.arange(shape[0]), _frequencies(settings))
    sinusoids = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(shape[0], -1)
    table = np.pad(sinusoids, [(0, 0), (0, shape[1] - sinusoids.shape[1])])
    token_std = embedding_std(settings) * (shape[1] ** 0.5 if settings.scale_embeddings else 1.0)
    return Normal(std * _RANDOM_SHARE, _as_mean(table * _AMPLITUDE * token_std))


def pass_sinusoids(projection: Any) -> None:
    """Starts the projection of narrow embeddings near the identity, so that it keeps the sinusoids."""
    _start_near(projection, np.eye(*projection.shape))


def aim_at_neighbours(query: Any, key: Any, settings: ModelSettings) -> None:
    """Starts the first two heads, or the first half, on the tokens at offsets -1, 1, -2, 2 and so on."""
    frequencies, width = _frequencies(settings), settings.head_width
    used = 2 * len(frequencies)
    # The sinusoids share the norm of a state with its token and that token's type.
    energy = len(frequencies) * _AMPLITUDE**2
    rest = settings.embedding_width * (2 if settings.token_types else 1)
    match = settings.embedding_width * energy / (energy + rest)
    gain = (_LOGIT_OF_A_NEIGHBOUR / (max(match, 1.0) * settings.attention_scale)) ** 0.5
    queries, keys = np.zeros(query.shape), np.zeros(key.shape)
    for head in range(min(settings.num_heads, max(2, settings.num_heads // 2))):
        angles = frequencies * (head // 2 + 1) * (1 if head % 2 else -1)
        rotation = np.kron(np.diag(np.cos(angles)), np.eye(2))
        rotation += np.kron(np.diag(np.sin(angles)), [[0, 1], [-1, 0]])
        kv_head = head * settings.kv_heads // settings.num_heads
        queries[:used, head * width :][:, :used] = gain * rotation
        keys[:used, kv_head * width :][:, :used] = gain * np.eye(used)
    _start_near(query, queries)
    _start_near(key, keys)


def _frequencies(settings: ModelSettings) -> np.ndarray:
    """Draws fixed frequencies. Evenly spaced ones would make distant positions look alike.

    A narrower network, such as ELECTRA's generator, gets the first few of a wider one's.
    """
    features = min(settings.head_width, settings.embedding_width // 2, settings.d_model)
    return np.random.RandomState(0).uniform(0, np.pi, features // 2)


def _start_near(kernel: Any, mean: np.ndarray) -> None:
    kernel.set_raw_value(transformed(kernel, lambda value: value * _RANDOM_SHARE + mean.astype(np.float32)))
    kernel.set_metadata(start=Normal(kernel.start.std * _RANDOM_SHARE, _as_mean(mean)))


def _as_mean(matrix: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix.tolist()))

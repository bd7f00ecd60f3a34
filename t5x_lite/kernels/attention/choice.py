"""Which back end serves a case, and why."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import get_args

import jax

from t5x_lite.errors import InputError, suggest
from t5x_lite.kernels import devices
from t5x_lite.kernels.attention.case import Case
from t5x_lite.kernels.attention.names import Backend

logger = logging.getLogger(__name__)

_MODULES = {"triton": "triton.attention"}
_PLATFORMS = {"cudnn": "gpu", "triton": "gpu", "splash": "tpu"}


def kernel(case: Case, backend: str) -> Callable[..., jax.Array]:
    """The back end's `attend`. It is imported only now, since Pallas is slow to import."""
    name, reason = choose(case, backend)
    _log_once(name, reason)
    return importlib.import_module(f"t5x_lite.kernels.attention.{_MODULES.get(name, name)}").attend


def choose(case: Case, backend: str) -> tuple[str, str]:
    """A back end's name, and the reason for it."""
    if backend not in get_args(Backend):
        raise InputError(f"There is no attention back end {backend!r}. {suggest(backend, get_args(Backend))}")
    if backend != "auto":
        if obstacle := _obstacle(case, backend):
            able = [name for name in get_args(Backend) if not _obstacle(case, name)]
            raise InputError(
                f"The attention back end {backend} {obstacle}, so it cannot serve {case} on "
                f"{case.platform.upper()}. Choose from: {', '.join(able)}."
            )
        return backend, "as asked"

    passed_over: list[str] = []
    for name, merit in _preferences(case):
        if not (obstacle := _obstacle(case, name)):
            return name, "; ".join([*passed_over, merit])
        passed_over.append(f"{name} {obstacle}")
    raise AssertionError("The last preference serves every case.")


def _preferences(case: Case) -> list[tuple[str, str]]:
    """Back ends and their merits, best first."""
    if _is_small(case):
        portable = ("plain", "the square of logits is small")
    else:
        portable = ("blockwise", "its memory is linear in length")
    if case.platform == "tpu":
        return [("splash", "the fused kernel for TPUs"), portable]
    if case.platform != "gpu":
        return [portable]
    cudnn = ("cudnn", "the vendor's kernel for this GPU")
    triton = ("triton", "it applies masks, relative bias and dropout inside the kernel")
    simple = case.segments != "packed" and case.bias == "none" and case.window is None and not case.prefix
    return [cudnn, triton, portable] if simple else [triton, cudnn, portable]


def _is_small(case: Case) -> bool:
    """Whether plain attention is quicker than blockwise, in memory that can be spared."""
    if case.platform == "cpu":  # With few heads, a block is too little work to share among cores.
        return case.heads * case.queries * case.keys <= 4 * 512**2
    return case.queries * case.keys <= 2048**2


def _obstacle(case: Case, backend: str) -> str | None:
    """Why the back end cannot serve the case, if it cannot."""
    platform = _PLATFORMS.get(backend)
    if platform is None:
        return None
    if case.platform != platform:
        return f"needs a {platform.upper()}"
    if platform == "gpu" and not devices.is_recent_nvidia():
        return "needs an NVIDIA GPU from Ampere on"
    full_precision = case.dtype not in ("bfloat16", "float16")
    obstacles: dict[str, dict[str, bool]] = {
        "cudnn": {
            "cannot apply our dropout masks": case.dropout_rate > 0,
            "needs bfloat16 or float16": full_precision,
            "needs a head size that is a multiple of 8, up to 128": case.head_dim not in range(8, 129, 8),
        },
        "triton": {"needs a head size up to 256": case.head_dim > 256},
        "splash": {
            "has no dropout": case.dropout_rate > 0,
            "takes no bias": case.bias != "none",
            "takes no prefix": case.prefix,
            "takes a window only in self-attention": case.window is not None and case.queries != case.keys,
        },
    }
    return next((obstacle for obstacle, applies in obstacles[backend].items() if applies), None)


@functools.cache
def _log_once(name: str, reason: str) -> None:
    logger.info("Attention uses %s: %s.", name, reason)

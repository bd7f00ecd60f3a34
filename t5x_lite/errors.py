"""The two ways in which t5x_lite fails on purpose."""

import difflib
import traceback
from collections.abc import Callable, Iterable

from t5x_lite.wording import listed


class InputError(ValueError):
    """A mistake in what the user gave. The message names the key, or the file and line, and the mend."""


class RunError(RuntimeError):
    """The input was sound but the work could not go on: a failed save, a diverged loss."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them when none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(word, known, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {listed((name[:60] for name in known), most=60)}."


def located(error: BaseException, is_theirs: Callable[[traceback.FrameSummary], bool]) -> str:
    """An error from a user's own code, after the last of their lines that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_theirs(frame)]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
    return f"{place}{type(error).__name__}: {error}"

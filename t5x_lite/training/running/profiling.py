"""A profiler trace of `train.profile_steps`."""

import contextlib
from pathlib import Path

import jax


class Profiler(contextlib.ExitStack):
    def __init__(self, steps: tuple[int, int] | None, folder: Path | None) -> None:
        super().__init__()
        self._steps, self._folder = steps, folder

    def follow(self, step: int, state: object) -> None:
        """Called between steps, with the number of the one before."""
        if self._steps is None or self._folder is None:
            return
        first, last = self._steps
        if step in (first - 1, last):
            jax.block_until_ready(state)
            self.close()
            if step < last:
                self.enter_context(jax.profiler.trace(self._folder))

"""Trunks and cooldowns.

Until its decay starts, a run on a stable-then-decay schedule takes the very steps that a longer one does. So the
longest run of a model is the trunk: it keeps a checkpoint where each shorter run's decay starts, and they fork there.
"""

from collections.abc import Collection

from t5x_lite.checkpoints.run_directory import RunDirectory
from t5x_lite.scaling.sweeps.directory import Manifest, Run, SweepDirectory


class Branches:
    """Without `sweep.branch`, no run has a family, and none forks."""

    def __init__(self, manifest: Manifest, directory: SweepDirectory) -> None:
        self._manifest, self._directory = manifest, directory

    def kept_steps(self, run: Run) -> list[int]:
        """Its own decay's start is among them, for a longer run that is added later."""
        starts = {other.decay_start for other in self._family(run)}
        return sorted(step for step in starts if 0 < step <= run.decay_start)

    def origin(self, run: Run) -> str | None:
        """The `fork_from` that it began with, or else the best that there is now."""
        own = self._run_directory(run)
        if own.steps():
            return own.read_record().config["fork_from"]
        sources = self._sources(run)
        return f"{sources[max(sources)].path.absolute()}@{max(sources)}" if sources else None

    def waits(self, run: Run, unfinished: Collection[Run]) -> bool:
        """Whether a longer run is yet to pass the step that this one would fork from."""
        longer = [other for other in self._family(run) if other.figures.steps > run.figures.steps]
        # The trunk is looked at first: once it has passed, its checkpoint is there to be found.
        is_coming = any(other in unfinished and self._position(other) < run.decay_start for other in longer)
        return is_coming and not self._run_directory(run).steps() and self._position(run) < run.decay_start

    def first_steps(self, unfinished: Collection[Run]) -> dict[str, int]:
        """The step that each run will go on from, if none fails."""
        first: dict[str, int] = {}
        for run in sorted(unfinished, key=lambda run: -run.figures.steps):
            is_passed = any(
                first.get(other.name, run.decay_start) < run.decay_start for other in self._family(run)
            )
            forks = is_passed and not self._run_directory(run).steps()
            first[run.name] = run.decay_start if forks else self._position(run)
        return first

    def _family(self, run: Run) -> list[Run]:
        if not self._manifest.rules.branch:
            return []
        return [other for other in self._manifest.runs if _model_of(other) == _model_of(run)]

    def _sources(self, run: Run) -> dict[int, RunDirectory]:
        """By step, the kept checkpoints that lie on this run's own path."""
        wanted, sources = self.kept_steps(run), dict[int, RunDirectory]()
        for other in self._family(run):
            source = self._run_directory(other)
            sources |= {
                step: source for step in source.steps() if step in wanted and step <= other.decay_start
            }
        return sources

    def _position(self, run: Run) -> int:
        steps = self._run_directory(run).steps() or self._sources(run)
        return max(steps, default=self._manifest.case(run.case).first_step)

    def _run_directory(self, run: Run) -> RunDirectory:
        return RunDirectory(self._directory.folder(run).path)


def _model_of(run: Run) -> tuple[str, dict[str, object]]:
    """All that it is given, but for its length."""
    return run.case, run.keys | {"train.steps": None}

"""Sends a run's rows to Weights & Biases."""

import importlib.util
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t5x_lite.checkpoints.run_directory import RunDirectory
from t5x_lite.config.cache import cache_folder
from t5x_lite.errors import InputError
from t5x_lite.storage.manifests import check_format, read_manifest, write_json

logger = logging.getLogger(__name__)

FORMAT = 1


def check_wandb(project: str | None) -> None:
    """For before any data is prepared."""
    if project is None:
        return
    if project.count("/") > 1 or not all(name.strip() for name in project.split("/")):
        raise InputError(f"train.wandb cannot be {project!r}. It should be PROJECT or TEAM/PROJECT.")
    if importlib.util.find_spec("wandb") is None:
        raise InputError("train.wandb needs the wandb package. Run `pip install 't5x-lite[wandb]'`.")


class WandbLog:
    def __init__(self, run: RunDirectory, config: dict[str, Any], *, resumes: bool) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it is read on import
        import wandb

        team, _, project = config["train"]["wandb"].rpartition("/")
        try:
            self._run: Any = wandb.init(
                entity=team or None,
                project=project,
                name=run.path.absolute().name,
                id=_run_id(run, resumes),
                resume="allow",
                reinit="create_new",
                config=config,
                dir=run.path if isinstance(run.path, Path) else cache_folder("wandb"),
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {str(error).rstrip('.')}. "
                "Set WANDB_MODE=offline to upload later, or train.wandb=None to go without."
            ) from error
        # Its own count of steps only goes up, so it would drop the steps that a resume takes again.
        self._run.define_metric("*", step_metric="step")
        self._has_failed = False

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._has_failed:
            return
        try:
            self._run.log({"step": step, **scalars})
        except Exception as error:  # whatever became of its service, that is no reason to stop training
            self._has_failed = True
            logger.warning(f"Weights & Biases gets no rows from step {step:,} on: {error}")

    def close(self) -> None:
        if not self._has_failed:
            self._run.finish()


def _run_id(run: RunDirectory, resumes: bool) -> str:
    file = run.path / "wandb.json"
    if resumes and (stored := read_manifest(file, "id")):
        check_format(file, stored["format"], FORMAT)
        return str(stored["id"])
    write_json(file, {"format": FORMAT, "id": (new := secrets.token_hex(8))})
    return new

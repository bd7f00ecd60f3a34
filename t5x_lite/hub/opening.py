"""Tells the kinds of MODEL apart."""

from t5x_lite.checkpoints.run_directory import RunDirectory, split_step
from t5x_lite.errors import InputError, suggest
from t5x_lite.hub.hub_model import HubModel
from t5x_lite.hub.pretrained import Pretrained
from t5x_lite.hub.student import open_run


def open_model(reference: str) -> Pretrained:
    """Opens a run directory, `DIR@STEP`, a Hugging Face folder or a hub name, whose files are downloaded."""
    if not reference.strip():
        raise InputError("MODEL is empty. Give a run directory, a Hugging Face folder or a hub name.")
    folder, step = split_step(reference)
    run = RunDirectory(folder)
    if not run.path.exists() and "/" in folder and (neighbours := _runs_beside(run)):
        # `runs/dmeo` could be a hub name, but among runs it is a slip, which needs no wait for the network.
        raise InputError(f"There is no folder {folder}. {suggest(folder, neighbours)}")
    is_damaged_run = run.steps() and run.tokenizer.is_dir()
    return (
        open_run(reference) if step is not None or run.holds_run() or is_damaged_run else HubModel(reference)
    )


def _runs_beside(run: RunDirectory) -> list[str]:
    folders = (file.parent for file in run.path.parent.glob(f"*/{run.config_file.name}"))
    return [str(folder) for folder in folders if RunDirectory(folder).holds_run()]

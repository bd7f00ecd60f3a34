"""Fine-tunes DistilBERT on a part of SST-2 by each method, for the same steps, and prints one table.

python -m benchmarks.few_parameters DATA/sst2 --workdir runs/few-parameters

A method that has its figures in the workdir is not run again.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

from t5x_lite.checkpoints.checkpoint import Checkpoint
from t5x_lite.checkpoints.metrics_log import read_rows
from t5x_lite.checkpoints.run_directory import RunDirectory

METHODS = {
    "full": ["--config.optimizer.learning_rate=5e-5"],
    "lora": ["--config", "finetune/lora"],
    "qlora": ["--config", "finetune/qlora"],
    "adapters": ["--config", "finetune/adapters"],
    "prompt": ["--config", "finetune/prompt"],
}


def measure(method: str, data: Path, workdir: Path, steps: int) -> dict[str, float]:
    """Of the whole command: reading the data, compiling, training, one evaluation and one save."""
    if workdir.exists():
        sys.exit(f"{workdir} is left from an unfinished run, and a resume would cost less. Delete it.")
    keys = {
        "init_from": "distilbert/distilbert-base-uncased",
        "data.train": data / "train.tsv",
        "data.eval": data / "dev.tsv",
        "data.max_examples": 4000,
        "train.steps": steps,
        "train.batch_size": 4,
        "eval.best": None,
    }
    command = [sys.executable, "-m", "t5x_lite", "train", "--config", "finetune/classify", *METHODS[method]]
    command += [f"--config.{name}={value}" for name, value in keys.items()]
    child = subprocess.Popen([*command, "--workdir", str(workdir)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{method} failed.")
    run = RunDirectory(workdir)
    checkpoint = Checkpoint(run.checkpoints, steps)
    trained = [shape for name, shape in checkpoint.shapes("weights").items() if name not in checkpoint.frozen]
    return {
        "accuracy": read_rows(run.metrics_file)[-1]["eval_accuracy"],
        "trained": sum(map(math.prod, trained)),
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss * 1024 / 1e6,
        "checkpoint_mb": _megabytes(workdir / "checkpoints" / str(steps)),
        "frozen_mb": _megabytes(workdir / "checkpoints" / "frozen"),
    }


def _megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of SST-2's train.tsv and dev.tsv")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()

    print("| method | accuracy | trained | CPU-seconds | peak memory | each checkpoint | stored once |")
    print("| --- " * 7 + "|")
    for method in arguments.methods:
        workdir = arguments.workdir / f"{method}-{arguments.steps}"
        file = workdir.with_suffix(".json")
        if not file.exists():
            file.write_text(json.dumps(measure(method, arguments.data, workdir, arguments.steps)))
        row = json.loads(file.read_text())
        sizes = " | ".join(f"{row[name]:,.0f} MB" for name in ("peak_mb", "checkpoint_mb", "frozen_mb"))
        figures = f"{row['accuracy']:.3f} | {row['trained']:,} | {row['cpu_seconds']:.0f} | {sizes}"
        print(f"| {method} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

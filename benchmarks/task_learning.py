"""Fine-tunes a small published encoder to tag or to answer, and prints its scores before and after.

    python benchmarks/task_learning.py tag wnut17/ --workdir runs/tag
    python benchmarks/task_learning.py extractive_qa xquad.en.json --workdir runs/answers

Of the questions, those on every sixth article are held out. Further flags, such as --config.train.epochs=3, go
to `train`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from t5x_lite.checkpoints.metrics_log import read_rows
from t5x_lite.checkpoints.run_directory import RunDirectory

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
KEYS = {
    "tag": {"data.length": 128, "train.batch_size": 4, "optimizer.learning_rate": 3e-4},
    "extractive_qa": {"data.length": 256, "train.batch_size": 4, "optimizer.learning_rate": 2e-4},
}
# A step that moves no weight, after which the new head is scored as it was drawn.
UNTRAINED = ["--config.train.epochs=None", "--config.train.steps=1", "--config.optimizer.learning_rate=1e-20"]


def split_by_article(file: Path, folder: Path) -> tuple[Path, Path]:
    articles = json.loads(file.read_bytes())["data"]
    sides = folder / "train.json", folder / "held_out.json"
    for is_held, side in enumerate(sides):
        own = [article for number, article in enumerate(articles) if (number % 6 == 5) == is_held]
        side.write_text(json.dumps({"data": own}))
    return sides


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=KEYS)
    parser.add_argument("data", type=Path, help="a folder with train.conll and dev.conll, or SQuAD's JSON")
    parser.add_argument("--workdir", type=Path, required=True)
    options, flags = parser.parse_known_args()
    options.workdir.mkdir(parents=True, exist_ok=True)
    if options.task == "tag":
        train, held_out = options.data / "train.conll", options.data / "dev.conll"
    else:
        train, held_out = split_by_article(options.data, options.workdir)
    keys = {"init_from": MODEL, "data.train": train, "data.eval": held_out, "train.epochs": 1}
    command = [sys.executable, "-m", "t5x_lite", "train", f"--config=finetune/{options.task}"]
    command += [f"--config.{name}={value}" for name, value in (keys | KEYS[options.task]).items()]
    for name, own in (("after", []), ("before", UNTRAINED)):
        subprocess.run([*command, *flags, *own, f"--workdir={options.workdir / name}"], check=True)
        for row in read_rows(RunDirectory(options.workdir / name).metrics_file):
            if scores := {key: round(value, 4) for key, value in row.items() if key.startswith("eval_")}:
                print(f"{name}, step {row['step']}: {scores}", flush=True)


if __name__ == "__main__":
    main()

"""Shows that pretraining here gives a useful model, for each layout: on BLiMP, and fine-tuned on SST-2.

    python benchmarks/usefulness.py --books BOOKS --blimp blimp.jsonl --sst2 sst2/ --workdir runs/useful

The pretrained network and the same one from scratch each try the same rates on 2,000 examples, with three seeds,
and are scored at their last step on the development set. Finished runs are kept, so the same command resumes.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from t5x_lite.parallel.host_memory import keep_freed_memory

SHARED = {
    "tokenizer.vocab_size": 8192,
    "tokenizer.lowercase": True,
    "optimizer.warmup_steps": 50,
    "eval.every": 1000,
    "eval.max_examples": 1024,
}
# Rows are short, as the sentences of both tasks are.
PRETRAINING: dict[str, dict[str, Any]] = {
    "decoder": {
        "data.length": 64,
        "train.batch_size": 64,
        "train.steps": 2400,
        "optimizer.learning_rate": 8e-3,
    },
    "encoder": {
        "data.length": 32,
        "train.batch_size": 128,
        "train.steps": 6000,
        "optimizer.learning_rate": 4e-3,
    },
    "encoder_decoder": {
        "data.length": 32,
        "train.batch_size": 128,
        "train.steps": 6000,
        "optimizer.learning_rate": 8e-3,
        "objective.noise_density": 0.3,
        "objective.mean_span_length": 2,
    },
}


def accuracies(layout: str, arguments: argparse.Namespace, side: str, keys: dict[str, Any]) -> list[float]:
    from t5x_lite import load_config, train

    run = arguments.workdir / layout
    task = {
        "data.train": arguments.sst2 / "train.tsv",
        "data.eval": arguments.sst2 / "dev.tsv",
        "data.max_examples": 2000,
        "train.batch_size": 4,
        "eval.best": None,
        "eval.batch_size": 32,
    }
    start = {"init_from": run} if side == "pretrained" else {"tokenizer.path": run / "tokenizer"}
    name = ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in (keys | arguments.keys).items())
    scores = []
    for seed in range(arguments.seeds):
        overrides = task | start | keys | arguments.keys | {"seed": seed}
        config = load_config(f"modern_{layout}:mini", "finetune/classify", overrides=overrides)
        scores.append(
            train(config, arguments.workdir / "sst2" / f"{layout}-{side}-{name}-{seed}").metrics[
                "eval_accuracy"
            ]
        )
    shown = " ".join(f"{score:.3f}" for score in scores)
    print(f"{layout}, {side}, {name or 'defaults'}: {statistics.fmean(scores):.3f} ({shown})", flush=True)
    return scores


def study(layout: str, arguments: argparse.Namespace) -> None:
    from t5x_lite import load_config, load_model, train

    run, keys = arguments.workdir / layout, SHARED | PRETRAINING[layout] | {"data.train": arguments.books}
    train(load_config(f"modern_{layout}:mini", overrides=keys, workdir=run), run)
    if arguments.blimp:
        found = load_model(run, "eval/minimal_pairs").evaluate(arguments.blimp)
        print(
            f"{layout}, BLiMP: {found['accuracy']:.3f}, word frequencies {found['frequency_baseline']:.3f}",
            flush=True,
        )
    if not arguments.sst2:
        return
    rates = [
        {"optimizer.name": "adamw_scaled", "optimizer.learning_rate": rate}
        for rate in arguments.relative_rates
    ]
    rates += [{"optimizer.learning_rate": rate} for rate in arguments.plain_rates]
    tried = [{}, *rates]
    if layout == "encoder_decoder":
        # Its default head is the one that exports, and reads the last position alone.
        tried += [keys | {"objective.pooling": "mean"} for keys in tried]
    found = {side: [accuracies(layout, arguments, side, keys) for keys in tried] for side in arguments.sides}
    if len(found) == 2 and arguments.seeds > 1:
        pretrained, scratch = (max(each, key=statistics.fmean) for each in found.values())
        error = (sum(map(statistics.variance, (pretrained, scratch))) / arguments.seeds) ** 0.5
        gap, loss = (
            statistics.fmean(pretrained) - statistics.fmean(each)
            for each in (scratch, found["pretrained"][0])
        )
        print(
            f"{layout}: pretraining gains {gap:.3f} ± {error:.3f}, and the defaults lose {loss:.3f} to the best"
        )


def main() -> None:
    from t5x_lite.cli.options import split_overrides
    from t5x_lite.config.layers import Typed

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--books", required=True)
    parser.add_argument("--blimp")
    parser.add_argument("--sst2", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--layouts", nargs="+", choices=PRETRAINING, default=list(PRETRAINING))
    parser.add_argument("--sides", nargs="+", default=["pretrained", "scratch"])
    parser.add_argument("--relative-rates", nargs="*", type=float, default=[0.03, 0.1])
    parser.add_argument("--plain-rates", nargs="*", type=float, default=[1e-3])
    parser.add_argument("--seeds", type=int, default=3)
    flags, keys = split_overrides(sys.argv[1:])
    arguments = parser.parse_args(flags)
    arguments.keys = {name: Typed(value) for name, value in keys.items()}  # for the fine-tuning
    keep_freed_memory()
    for layout in arguments.layouts:
        study(layout, arguments)


if __name__ == "__main__":
    main()

import contextlib
import gzip
import json
import shlex
import signal

import pytest

from t5x_lite.checkpoints.metrics_log import read_rows
from t5x_lite.checkpoints.run_directory import RunDirectory
from t5x_lite.cli.main import main
from t5x_lite.cli.terminal import Display
from tests.guides.walk import run, walk
from tests.labelled import sentences, write_pairs

SMALLER = {"model.d_model": 32, "model.num_layers": 1, "model.mlp_dim": 64, "tokenizer.vocab_size": 400}
SMALLER |= {"data.length": 32, "train.steps": 40}


def on_one_device(command, folder):
    return run(f"{command} --config.mesh.data=1", folder)


def until_ctrl_c(command, folder):
    def write(display, row):
        if row["step"] == 20:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        patch.setattr(Display, "write", write)
        assert main([*shlex.split(command)[1:], "--config.mesh.data=1"]) == 128 + signal.SIGINT
    return RunDirectory(folder / "runs" / "de").steps()


@pytest.mark.slow
def test_the_guide(tmp_path, text_file):
    pytest.importorskip("transformers")
    (tmp_path / "german").mkdir()
    (tmp_path / "german" / "a.jsonl.gz").write_bytes(gzip.compress(text_file.read_bytes()))
    lines = (json.dumps({"text": " ".join([*words, label])}) + "\n" for words, label, _ in sentences(400, 1))
    (tmp_path / "german" / "b.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    write_pairs(tmp_path, "kinds")
    words, label, _ = next(iter(sentences(1, 2)))
    replace = {
        "--config.train.steps=300": " ".join(f"--config.{name}={value}" for name, value in SMALLER.items()),
        "--workdir runs/kinds": "--workdir runs/kinds --config.data.length=32 --config.train.epochs=10",
        "Zwei Hunde spielen im Schnee.": " ".join(words),
    }

    saved, resumed, tuned, _, loaded = walk(
        "pretrain", tmp_path, replace, {0: until_ctrl_c, 2: on_one_device}
    )

    assert saved == [21]  # a row is written one step late
    assert "4 × cpu as data 1 × fsdp 4" in resumed.stderr and "Continuing from step 21" in resumed.stderr
    losses = {
        row["step"]: row["loss"] for row in read_rows(tmp_path / "runs/de/metrics.jsonl") if "loss" in row
    }
    assert list(losses) == [1, 10, 20, 30, 40] and losses[40] < losses[1] - 1
    assert float(tuned.stdout.partition("a score of ")[2][:6]) > 0.8
    assert loaded.stdout.strip() == label

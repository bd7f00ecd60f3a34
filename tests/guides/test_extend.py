import json
import math
import sys

import pytest

from t5x_lite import load_config, load_model
from t5x_lite.checkpoints.metrics_log import read_rows
from t5x_lite.errors import InputError
from tests.guides.walk import walk
from tests.runs import write_text

CHEAPER = {
    '"d_model": 64, "mlp_dim": 176': '"d_model": 16, "mlp_dim": 32, "num_layers": 1',
    "--config.data.train=notes": "--config.data.train=notes --config.tokenizer.vocab_size=512 "
    "--config.data.length=32 --config.mesh.data=1 --config.optimizer.warmup_steps=5",
    "steps=100": "steps=20",
    "steps=200": "steps=40",
}


@pytest.mark.slow
def test_an_objective_and_a_preset_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "notes").mkdir()
    write_text(tmp_path / "notes" / "text.jsonl")
    shown, _, resumed, scored, _, planned = walk("extend", tmp_path, CHEAPER)
    run = tmp_path / "runs" / "ahead"

    assert "ahead_weights" in shown.stdout and "from step 20" in resumed.stderr
    rows = read_rows(run / "metrics.jsonl")
    first, *_, last = (row for row in rows if "loss" in row)
    assert last["step"] == 40 and last["ahead_loss"] < first["ahead_loss"] - 0.3
    assert math.isclose(last["loss"], last["token_loss"] + 0.3 * last["ahead_loss"], rel_tol=1e-4)
    scores = dict(line.split() for line in scored.stdout.splitlines())
    assert math.isclose(float(scores["loss"]), rows[-1]["eval_loss"], rel_tol=1e-3)
    exported = json.loads((tmp_path / "ahead-model" / "config.json").read_text())
    assert (exported["architectures"], exported["hidden_size"]) == (["LlamaForCausalLM"], 16)
    assert f"{3072 * 3073:,}" in planned.stdout  # the extra layer

    with pytest.raises(InputError, match="names code from outside"):
        load_model(run)
    model = load_model(run, overrides={"objective.name": "lookahead:Lookahead"})
    assert model.generate("Ba", min_new_tokens=2, max_new_tokens=2)[0]["text"]
    assert load_config("finetune/classify", overrides={"init_from": run}).model.d_model == 16

import shlex

import pytest

from t5x_lite import load_config
from t5x_lite.scaling.sweeps import runner
from t5x_lite.scaling.sweeps.table import read_table
from tests.guides.walk import walk
from tests.runs import losses_of, write_text
from tests.scaling.sweeps.sweeping import training

# Sizes this far apart put each minimum inside the grid, whatever the initial weights.
CHEAPER = {
    "budgets=1e10,3e10,1e11": "budgets=3e8,5e8,8e8",
    "tokens_per_parameter=2,9,40": "tokens_per_parameter=[] --config.sweep.sizes=1e3,4e3,80e3 "
    "--config.optimizer.name=adamw "
    "--config.model.num_layers=1 --config.model.num_heads=16 --config.data.length=16",
    "4e11": "2e9",
    "1e18": "1e12",
}


@pytest.mark.slow
def test_a_sweep_leads_to_a_better_run_a_plan_for_a_pod_and_a_report(tmp_path, monkeypatch):
    (tmp_path / "books").mkdir()
    write_text(tmp_path / "books" / "text.jsonl", documents=800)
    monkeypatch.setattr(runner, "LocalLauncher", lambda _: training())  # so that JAX is imported once
    _, fitted, trained, for_pod, planned, reported = walk("scaling-study", tmp_path, CHEAPER)

    rows = read_table(tmp_path / "sweeps" / "books")
    assert [row.status for row in rows] == ["finished"] * 9
    *_, (_, name, loss) = losses_of(tmp_path / "runs" / "budget-2e9")
    assert name == "eval_loss" and loss < min(row.loss for row in rows)

    # Each command prints the next.
    assert shlex.join(shlex.split(trained.command)) in fitted.stdout
    assert shlex.join(shlex.split(planned.command)) in for_pod.stdout
    assert "It fits v5e-256" in planned.stdout and "can use only" not in planned.stdout
    pods = load_config(tmp_path / "sweeps" / "books" / "budget-1e12.json")
    assert pods.mesh.sizes(256)["data"] == 256 and pods.train.batch_size % 256 == 0

    page = (tmp_path / reported.stdout.strip()).read_text(encoding="utf-8")
    assert "IsoFLOP curves" in page and "For 2e9 FLOPs" in page
    assert all(row.name in page for row in rows)

"""A sweep that the first release stored must open in every later one. Never make the archive again."""

import csv
import json
import tarfile
from pathlib import Path

import pytest

from t5x_lite import load_config
from t5x_lite.cli.main import main

FIXTURE = Path(__file__).with_name("format_1.tar.xz")
SWEEP = ["sweep", "--config", "config.json", "--workdir", "sweep"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The rows of its table. It has 9 IsoFLOP runs without their checkpoints, and its config and text beside it."""
    with tarfile.open(FIXTURE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return table()


def table():
    with Path("sweep/table.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def printed(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_same_command_trains_nothing_and_keeps_every_cell(stored, capsys):
    assert printed(capsys, *SWEEP)["flops_to_train"] == 0
    assert all(old.items() <= new.items() for old, new in zip(stored, table(), strict=True))


def test_a_budget_can_be_added(stored, capsys):
    runs = printed(capsys, *SWEEP, "--config.sweep.budgets=2e9", "--dry-run")["runs"]
    assert [run["status"] for run in runs] == ["finished"] * 9 + ["pending"] * 3
    assert {run["group"] for run in runs} == {stored[0]["group"]}


def test_fit_gives_its_forecast_and_a_config(stored, capsys):
    budget = printed(capsys, "fit", "sweep", "--budget=2e9", "--method=isoflop")["budget"]
    assert (budget["parameters"], budget["loss"]) == pytest.approx((9590, 3.352), rel=1e-3)
    experiment = load_config(budget["config"]["path"])
    assert Path(experiment.tokenizer.path).parent == Path("sweep/tokenizers").absolute()
    assert budget["config"]["flops"] == pytest.approx(2e9, rel=0.01)


def test_report_shows_every_run_and_its_curves(stored, capsys):
    page = Path(printed(capsys, "report", "sweep")["page"]).read_text(encoding="utf-8")
    assert all(row["name"] in page and f"{float(row['loss']):.4f}" in page for row in stored)
    assert "IsoFLOP curves" in page and "Training loss" in page

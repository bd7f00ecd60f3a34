"""Resuming a sweep, adding to it, and what it stores. Nothing is trained here."""

import csv
import json
import shutil

import pytest

from t5x_lite import InputError
from t5x_lite.cli.main import main
from t5x_lite.experiment.configure import load_config
from t5x_lite.experiment.outside_code import code_fingerprints
from t5x_lite.experiment.text_data import fingerprints_of, open_text
from t5x_lite.planning.targets import Target
from t5x_lite.scaling.sweeps.directory import RunOutcome, SweepDirectory
from t5x_lite.scaling.sweeps.recommend import recommend
from t5x_lite.scaling.sweeps.table import csv_text, is_sweep, read_table
from tests.runs import flags, write_text
from tests.scaling.sweeps.sweeping import Instant, finish, planned, swept

ISOFLOP = {"sweep.budgets": [1e9], "sweep.sizes": [10_000, 25_000]}


def test_the_same_command_skips_what_is_final_and_retries_what_failed(tmp_path, text_file):
    def mixed(folder):
        if outcome := {
            "seed=1": RunOutcome("diverged", "NaN."),
            "seed=2": RunOutcome("failed", "No room."),
        }.get(folder.path.name):
            folder.write_outcome(outcome)
        elif folder.path.name != "seed=3":  # which dies without a word
            finish(folder)

    rows = swept(tmp_path, text_file, Instant(mixed), sweep__grid={"seed": [0, 1, 2, 3, 4]})
    assert [(row.status, row.loss, row.error) for row in rows.values()] == [
        ("finished", 3.0, None),
        ("diverged", None, "NaN."),
        ("failed", None, "No room."),
        ("failed", None, "Its process exited with 9."),
        ("finished", 3.0, None),
    ]
    swept(tmp_path, text_file, again := Instant(), sweep__grid={"seed": [0, 1, 2, 3, 4]})
    assert again.started == ["seed=2", "seed=3"]


def test_a_run_that_stops_after_saving_is_started_again_while_it_advances(tmp_path, text_file):
    def two_steps_at_most(folder):
        steps = folder.path / "checkpoints"
        (steps / ("2" if steps.exists() else "1")).mkdir(parents=True, exist_ok=True)
        (folder.path / "config.json").write_text(
            '{"format": 1, "config": {"fork_from": null}, "fingerprints": {}}'
        )

    rows = swept(tmp_path, text_file, launcher := Instant(two_steps_at_most), sweep__grid={"seed": [0]})
    assert launcher.started == ["seed=0"] * 3
    assert rows["seed=0"].status == "failed"


def test_points_and_whole_axes_can_be_added_after_a_move(tmp_path, text_file):
    first = swept(tmp_path / "here", text_file, Instant(), **ISOFLOP)
    shutil.move(tmp_path / "here", moved := tmp_path / "there")
    more = ISOFLOP | {"sweep.budgets": [2e9], "model.remat": "full"}
    second = swept(moved, text_file, launcher := Instant(), **more)
    assert (len(launcher.started), list(second)[:2]) == (2, list(first))

    third = swept(moved, text_file, launcher := Instant(), **ISOFLOP, sweep__grid={"seed": [0, 1]})
    assert [third[name].varied for name in launcher.started] == [{"seed": 1}] * 2
    assert [third[name].varied for name in second] == [{"seed": 0}] * 4
    given = load_config(moved / "runs" / launcher.started[0] / "given.json")
    assert given.tokenizer.path.startswith(str(moved / "tokenizers"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer.weight_decay": 0.5}, "optimizer.weight_decay was .* and is now 0.5"),
        ({"optimizer.weight_decay": 0.5, "sweep.grid": {"seed": [5]}}, "optimizer.weight_decay was"),
        ({"sweep.rate_exponent": 1}, "sweep.rate_exponent was 0.5 and is now 1"),
        ({"sweep.grid": {"optimizer.warmup_steps": [2]}}, "warmup_steps was 0 and is now as given"),
        ({"eval.max_examples": 2}, "eval.max_examples was None"),
        ({"data.train": "other"}, "the data has changed"),
    ],
)
def test_a_change_that_would_spoil_the_comparison_is_refused(tmp_path, text_file, change, message):
    keys = {"sweep.grid": {"seed": [0]}, "sweep.tokens": [2000]}
    swept(tmp_path / "sweep", text_file, Instant(), **keys)
    if "data.train" in change:
        change = {"data.train": str(write_text(tmp_path / "other.jsonl", seed=1))}
    with pytest.raises(InputError, match=message):
        planned(tmp_path / "sweep", text_file, **keys | change)


def test_runs_of_equal_steps_and_other_batches_are_all_trained(tmp_path, text_file, caplog):
    keys = {"sweep.batch_exponent": 1}
    first = swept(tmp_path, text_file, Instant(), **keys, sweep__tokens=[768, 770, 1536])
    assert {name: row.tokens for name, row in first.items()} == {"batch4-steps6": 768, "batch8-steps6": 1536}
    assert caplog.text.count("round to the same run") == 1
    swept(tmp_path, text_file, later := Instant(), **keys, sweep__tokens=[1536, 3072])
    size = first["batch4-steps6"].size
    swept(tmp_path, text_file, later, **keys, sweep__tokens=[768], sweep__sizes=[size])
    assert later.started == ["batch16-steps6", "width16-batch4-steps6"]


def test_a_sweep_whose_runs_all_failed_takes_a_mended_config(tmp_path, text_file):
    failing = Instant(lambda folder: folder.write_outcome(RunOutcome("failed", "Out of memory.")))
    swept(tmp_path, text_file, failing, sweep__grid={"seed": [0]})
    (row,) = swept(tmp_path, text_file, Instant(), sweep__grid={"seed": [0]}, train__batch_size=2).values()
    assert (row.status, row.batch_size) == ("finished", 2)


def test_families_share_a_tokenizer_and_text_but_not_a_group(tmp_path, text_file):
    keys = {
        "sweep.presets": ["gpt2:tiny", "llama:tiny", "t5:tiny"],
        "tokenizer.kind": "unigram",
        "model.num_kv_heads": None,
    }
    plan = planned(tmp_path, text_file, preset=None, **keys, sweep__budgets=[2e9])
    gpt2, llama, t5 = plan.manifest.cases
    assert gpt2.fingerprints == llama.fingerprints == t5.fingerprints
    assert gpt2.group == llama.group != t5.group
    assert [run.figures.flops for run in plan.asked] == pytest.approx([2e9] * 3, rel=0.02)
    # A denoiser's row draws more text than it holds.
    per_token = [run.figures.epochs / run.figures.tokens for run in plan.asked]
    assert per_token[0] == pytest.approx(per_token[1]) and per_token[2] > 1.05 * per_token[0]


@pytest.mark.slow
def test_other_tokenizers_and_held_out_texts_make_other_groups(tmp_path, text_file):
    other = str(write_text(tmp_path / "other.jsonl", seed=1))
    mixes = planned(
        tmp_path / "a", text_file, sweep__grid={"data.train": [str(text_file), other]}
    ).manifest.cases
    assert mixes[0].tokenizer == mixes[1].tokenizer and mixes[0].group != mixes[1].group
    grid = {"tokenizer.vocab_size": [512, 480], "objective.z_loss": [0, 1e-4]}
    groups = [case.group for case in planned(tmp_path / "b", text_file, sweep__grid=grid).manifest.cases]
    assert groups[0] == groups[1] != groups[2] == groups[3]


def test_a_grid_of_models_to_start_from_uses_their_own_tokenizer(tmp_path, text_file, finished_run):
    grid = {"init_from": [f"{finished_run}@2", f"{finished_run}@6"], "seed": [0, 1]}
    rows = swept(tmp_path, text_file, Instant(), sweep__grid=grid)
    assert len(rows) == 4 and len({row.group for row in rows.values()}) == 1
    given = load_config(list(rows.values())[-1].folder / "given.json")
    assert (given.init_from, given.seed, given.tokenizer.path) == (
        f"{finished_run}@6",
        1,
        str(finished_run / "tokenizer"),
    )
    swept(tmp_path, text_file, again := Instant(), sweep__grid=grid)
    assert again.started == []


def test_a_recommendation_at_a_runs_size_and_budget_is_that_run(tmp_path, text_file):
    row = list(swept(tmp_path, text_file, Instant(), **ISOFLOP).values())[1]
    config, figures = recommend(tmp_path, "base", size=row.size * 1.05, budget=row.budget)
    assert (figures.size, figures.tokens, figures.flops) == (row.size, row.tokens, row.flops)
    config_there, there = recommend(
        tmp_path, "base", size=row.size, budget=row.budget, target=Target("h100", 24)
    )
    assert row.batch_size != there.batch_size == 24
    assert (config["mesh"]["data"], config_there["mesh"]["data"]) == (1, None)
    experiment = load_config(config)
    assert experiment == load_config(row.folder / "given.json")
    assert (
        fingerprints_of(open_text(experiment), experiment)
        == SweepDirectory(tmp_path).read().cases[0].fingerprints
    )


def test_a_recommendation_finds_its_tokenizer_after_the_sweep_has_moved(tmp_path, text_file):
    row = next(iter(swept(tmp_path / "old", text_file, Instant(), **ISOFLOP).values()))
    config = recommend(tmp_path / "old", "base", size=row.size, budget=row.budget).config
    (tmp_path / "old" / "budget.json").write_text(json.dumps(config))
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert [load_config(moved / "budget.json").tokenizer.path] == list(map(str, moved.glob("tokenizers/*")))


def test_a_sweep_with_a_teacher_resumes_after_the_project_has_moved(
    tmp_path, text_file, finished_run, monkeypatch
):
    keys = {"objective.name": "distillation", "objective.teacher": "teacher", "sweep.grid.seed": [0]}
    shutil.copytree(finished_run, tmp_path / "old" / "teacher")
    monkeypatch.chdir(tmp_path / "old")
    [row] = swept("sweep", text_file, Instant(), **keys).values()
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    rows = swept("sweep", text_file, launcher := Instant(), **keys | {"sweep.grid.seed": [0, 1]})
    assert launcher.started == ["seed=1"] and {each.group for each in rows.values()} == {row.group}
    with pytest.raises(InputError, match=r"objective.teacher was .*teacher@6 and is now .*teacher@4"):
        planned("sweep", text_file, **keys | {"objective.teacher": "teacher@4"})


def test_a_recommendation_imports_no_code_that_a_sweep_names(tmp_path, text_file):
    swept(tmp_path, text_file, Instant(), **ISOFLOP)
    file = tmp_path / "sweep.json"
    file.write_text(file.read_text().replace('"causal_lm"', '"their_module:Objective"'))
    with pytest.raises(InputError, match="code from outside"):
        recommend(tmp_path, "base", size=1e4, budget=1e9)


def test_a_dry_run_lists_cost_and_epochs_and_writes_nothing(tmp_path, text_file, capsys):
    words = [
        "sweep",
        "--config=gpt2:tiny",
        *flags(text_file),
        "--config.sweep.tokens=5120,512000",
        "--dry-run",
    ]
    assert (
        main([*words, "--config.sweep.batch_exponent=0", "--workdir", str(tmp_path / "sweep"), "--json"]) == 0
    )
    out, err = capsys.readouterr()
    short, long = json.loads(out)["runs"]
    assert (short["tokens"], short["status"], long["steps"]) == (5120, "pending", 4000)
    assert long["epochs"] == pytest.approx(100 * short["epochs"])
    assert json.loads(out)["flops_to_train"] == short["flops"] + long["flops"]
    assert "1 run will repeat the data" in err
    assert not (tmp_path / "sweep").exists()


def test_what_is_not_this_format_is_refused(tmp_path, text_file, finished_run):
    swept(tmp_path, text_file, Instant(), sweep__grid={"seed": [0]})
    assert is_sweep(tmp_path) and not is_sweep(finished_run)
    with pytest.raises(InputError, match="no readable sweep"):
        planned(finished_run, text_file, sweep__grid={"seed": [0]})
    with pytest.raises(InputError, match="is a file"):
        planned(text_file / "sweep", text_file, sweep__grid={"seed": [0]})
    with SweepDirectory(tmp_path).lock(), pytest.raises(InputError, match="Another process"):
        swept(tmp_path, text_file, Instant(), sweep__grid={"seed": [0]})
    file = tmp_path / "sweep.json"
    whole = file.read_text()
    for content, message in [
        (whole.replace('"format": 2', '"format": 3'), "Upgrade"),
        (whole.replace('"decay_start"', '"x"'), "damaged at runs.0.decay_start"),
        (whole[:100], "damaged"),
    ]:
        file.write_text(content)
        with pytest.raises(InputError, match=message):
            read_table(tmp_path)


def test_users_text_is_a_safe_folder_name_and_stays_text_in_the_table(tmp_path, text_file):
    values = ["=1+1", "../../x", "A", "a"]
    rows = swept(tmp_path, text_file, Instant(), sweep__grid={"train.xla_flags.note": values})
    assert list(rows) == ["note=1_1", "note=x", "note=A", "note=a.2"]
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert [row["train.xla_flags.note"] for row in cells] == ["'=1+1", *values[1:]]
    assert cells[0]["loss"] == "3.0"


@pytest.mark.parametrize(
    "text", ["=A1", "+1", "-x", "@sum", " =1", "\t=1", "＝1", "007", "1e5", "1/2", "TRUE", "'a"]
)
def test_text_that_a_spreadsheet_would_convert_is_marked_and_numbers_are_not(text):
    content = csv_text([{"text": text, "number": -1.5}, {"text": 'é,"\n', "more": [1]}])
    rows = list(csv.reader(content.removeprefix("\ufeff").splitlines(keepends=True)))
    assert rows == [["text", "number", "more"], [f"'{text}", "-1.5", ""], ['é,"\n', "", "[1]"]]


def test_an_edited_class_is_refused_but_a_comment_or_another_class_is_not(tmp_path, text_file, monkeypatch):
    source = (
        "from flax import nnx\n"
        "class Own(nnx.Module):\n"
        "    def __init__(self, settings, *, rngs):\n"
        "        self.up = nnx.Linear(settings.d_model, settings.d_model, rngs=rngs)\n"
        "    def __call__(self, x):\n"
        "        return nnx.relu(self.up(x))\n"
    )
    (file := tmp_path / "edited_mlp.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    keys = {"sweep.grid": {"model.mlp": ["edited_mlp:Own"]}}
    swept(tmp_path / "sweep", text_file, Instant(), **keys)

    file.write_text(source.replace("(x))", "(x))  # a comment") + "class Another: ...\n")
    assert len(planned(tmp_path / "sweep", text_file, **keys).asked) == 1
    file.write_text(source.replace("relu", "sigmoid"))
    with pytest.raises(InputError, match="the code of edited_mlp:Own has changed"):
        planned(tmp_path / "sweep", text_file, **keys)


def described(rows):
    return f"{rows['count']:>{rows['width']}} rows"


def test_the_digest_of_code_is_the_same_on_every_python():
    tree = {"optimizer": {"schedule": f"{__name__}:described"}}
    assert list(code_fingerprints(tree).values()) == ["1b9185594c40b3eb2fd8899e1d4551cd"]

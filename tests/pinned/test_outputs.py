"""Pins the fields that `--json` prints, at every depth, and the columns of `metrics.jsonl`."""

import functools
import itertools
import json
import shlex
import tarfile
from pathlib import Path

import pytest

from t5x_lite.checkpoints.metrics_log import read_rows
from t5x_lite.checkpoints.run_directory import RunDirectory
from tests.guides.walk import run
from tests.hub.folders import ANSWER, classify
from tests.inference.heads import folder_of  # noqa: F401
from tests.labelled import MOODS, write_classes, write_lines, write_questions, write_tagged
from tests.objectives.cases import CASES, objective_of
from tests.pinned.pins import assert_pinned
from tests.runs import flags, write_text
from tests.scaling.fitting.laws import true_loss

pytestmark = pytest.mark.slow

STORED_SWEEP = Path(__file__).parents[1] / "scaling" / "sweeps" / "format_1.tar.xz"

# The keys of these are data, such as labels, and not fields.
MAPS = {"probabilities", "arrays", "overrides", "overrides_that_fit", "groups"}
COUNTED = {"masks[]", "answers"}  # their lengths are the defaults of --top


def fields(value, path=""):
    if isinstance(value, list):
        if path in COUNTED:
            yield f"{path} holds {len(value)}"
        for entry in value:
            yield from fields(entry, path and f"{path}[]")
    elif isinstance(value, dict):
        for name, inner in value.items():
            whole = f"{path}.{'*' if path in MAPS else name}".lstrip(".")
            if path not in MAPS:
                yield whole
            yield from fields(inner, whole)


def printed(command, folder, *, title=None):
    result = json.loads(run(f"t5x-lite {command} --json", folder).stdout)
    return {f"{title or command.split()[0]} {field}" for field in fields(result)}


def columns(workdir):
    return {f"metrics.jsonl {name}" for row in read_rows(RunDirectory(workdir).metrics_file) for name in row}


def of_pretraining(folder):
    small = f"--config gpt2:tiny {' '.join(flags(write_text(folder / 'text.jsonl').name, train__steps=2))}"
    run(f"t5x-lite train {small} --workdir run", folder)
    yield from columns(folder / "run")
    for command in [
        "config --list",
        f"tokenizer {small} --out vocabulary",
        f"prepare {small}",
        f"inspect {small}",
        f"plan {small} --target v5e-4",
        f"bench {small} --steps 1",
        "evaluate run",
        "generate run --prompt Ba --max-new-tokens 1",
        "predict run --text Ba --job embed",
        "export run --out exported",
        "compress run --weight-bits 8 --out compressed",
        "report run",
        "attention run --text Ba",
    ]:
        yield from printed(command, folder)


def of_a_mixture(folder):
    """Each source, and each term of the loss, gets columns of its own."""
    sources = {name: write_text(folder / f"{name}.jsonl", seed).name for seed, name in enumerate("AB")}
    keys = shlex.join(flags(json.dumps(sources), train__steps=2, objective__name="mlm_nsp"))
    run(f"t5x-lite train --config bert:tiny {keys} --workdir mixed", folder)
    yield from columns(folder / "mixed")
    yield from printed("predict mixed --text 'Ba [MASK].'", folder, title="predict[fill]")


def of_terms():
    """An objective with several terms logs each."""
    for name, layout in [*CASES, ("extractive_qa", "encoder")]:
        if len(terms := objective_of(name, layout).terms()) > 1:
            yield from (f"metrics.jsonl[{name}] {term}_loss" for term in terms)


def of_tasks(folder, model_of):
    """A task's run logs what `evaluate` prints, after `eval_`."""
    scores = [{"text": "Ba " * count, "score": count / 2} for count in range(1, 5)]
    tags = ("name", "tag"), ("labels", ("O", *(f"B-{label}" for label in MOODS)))
    too_long = "Ba " * 40
    for title, task, data, inputs in [
        ("label", classify("tanh", tuple(MOODS)), write_classes(folder, count=8), f"--pair '{too_long}'"),
        ("regression", classify("tanh", None), write_lines(folder / "scores.jsonl", scores), ""),
        ("tag", tags, write_tagged(folder, count=8), ""),
        ("answer", ANSWER, write_questions(folder, count=8), None),
    ]:
        model = f"{model_of('bert', task=task, num_layers=1)} --config.mesh.data=1"
        given = f"--file {data.name}" if inputs is None else f"--text 'Ba happy do gloomy' {inputs}"
        yield from printed(f"predict {model} {given}", folder, title=f"predict[{title}]")
        yield from printed(
            f"evaluate {model} --config.data.eval={data.name}", folder, title=f"evaluate[{title}]"
        )


def of_scaling(folder):
    """The stored sweep spares training one."""
    with tarfile.open(STORED_SWEEP) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(folder)
    yield from printed("sweep --config config.json --workdir sweep --dry-run", folder)
    yield from printed("fit sweep --budget 2e9 --method isoflop", folder)

    runs = itertools.product("AB", (1e7, 1e8, 1e9, 1e10), (1e9, 1e10, 1e11, 1e12))
    rows = "".join(f"{kind},{n},{d},{true_loss(n, d)}\n" for kind, n, d in runs)
    (folder / "runs.csv").write_text(f"kind,parameters,tokens,loss\n{rows}")
    yield from printed("fit runs.csv --group-by kind", folder)


def test_the_outputs_are_those_pinned(folder_of, tmp_path_factory):  # noqa: F811
    fresh = functools.partial(tmp_path_factory.mktemp, "outputs")
    found = [
        *of_pretraining(fresh()),
        *of_a_mixture(fresh()),
        *of_terms(),
        *of_tasks(fresh(), folder_of),
        *of_scaling(fresh()),
    ]
    assert_pinned(found, Path(__file__).with_name("outputs.txt"))

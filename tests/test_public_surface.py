"""Pins the Python names, commands, flags, config keys, presets and JSON fields that users' programs rely on.

A released line of `public_surface.txt` never goes away. To record new ones, run `python -m tests.test_public_surface`.
"""

import argparse
import dataclasses
import inspect
import json
import tempfile
import typing
from pathlib import Path

import pytest

import t5x_lite
from t5x_lite.cli.main import build_parser
from t5x_lite.config.files import shipped_configs, sizes
from t5x_lite.data.vocabulary import Vocabulary
from t5x_lite.data.window import Window
from t5x_lite.models.attention import ATTENTIONS
from t5x_lite.models.blocks import BLOCKS
from t5x_lite.models.positions import POSITIONS
from t5x_lite.models.stacks import STACKS
from t5x_lite.scaling.sweeps.settings import SweepSettings
from t5x_lite.training.experiment import Experiment
from t5x_lite.training.train import Outcome
from tests.guides.walk import run
from tests.runs import flags, write_text

PINNED = Path(__file__).with_name("public_surface.txt")
TABLES = {"attention": ATTENTIONS, "block": BLOCKS, "positions": POSITIONS, "stack": STACKS}

# Of these classes, only the members that the docs name are public. The last three are handed to users' code.
MEMBERS = {
    t5x_lite.Objective: (
        "layouts window example needs terms loss networks is_frozen hidden_states linear_head token_term"
    ),
    t5x_lite.Optimizer: "direction",
    t5x_lite.Setup: "model vocabulary length training",
    Outcome: "step finished signal metrics best_step stopped_early",
    Vocabulary: "size pad eos bos mask sentinels is_special starts_word ends_sentence ordinary_ids",
    Window: "tokens segments",
}


def arguments(name, function):
    """A line for each, so that adding an optional one takes no line away."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "cls"):
            by_place = parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
            yield f"{name}({parameter.name}){f' at {place}' * by_place}{' required' * required}"


def members(cls):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("t5x_lite")]
    found = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    for name in found & set(MEMBERS[cls].split()) if cls in MEMBERS else found:
        if not name.startswith("_"):
            yield f"{cls.__name__}.{name}"
            if inspect.isfunction(method := getattr(cls, name, None)):
                yield from arguments(f"{cls.__name__}.{name}", method)


def python_names():
    yield from t5x_lite.__all__
    for thing in {getattr(t5x_lite, name) for name in t5x_lite.__all__} | MEMBERS.keys():
        yield from members(thing) if inspect.isclass(thing) else arguments(thing.__name__, thing)


def commands_and_flags():
    commands = next(each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield command
        for action in parser._actions:
            for flag in set(action.option_strings or [action.dest.upper()]) - {"-h", "--help"}:
                yield f"{command} {flag}{' required' * action.required}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def config_keys(cls, prefix="", inherited=()):
    """With defaults, which stored runs that lack a key rely on."""
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        kind, name = hints[field.name], prefix + field.name
        if "registry" in field.metadata:
            yield from config_keys(kind, f"{name}.")
            for part_name, part in field.metadata["registry"].classes.items():
                yield f"{name}.name can be {part_name}"
                yield from config_keys(part, f"{name}[{part_name}].", dataclasses.fields(kind))
        elif dataclasses.is_dataclass(kind):
            yield from config_keys(kind, f"{name}.")
        elif field not in inherited:
            yield name if field.default is dataclasses.MISSING else f"{name} = {field.default!r}"
            for each in (kind, *typing.get_args(kind)):
                if typing.get_origin(each) is typing.Literal:
                    yield from (f"{name} can be {choice}" for choice in typing.get_args(each))


def surface():
    kinds = {
        "python": python_names(),
        "command": commands_and_flags(),
        "key": [
            *config_keys(Experiment),
            *config_keys(SweepSettings, "sweep."),
            *(f"model.{key} can be {name}" for key, table in TABLES.items() for name in table.classes),
        ],
        "config": [
            f"{name}{suffix}"
            for name, file in shipped_configs().items()
            for suffix in ("", *(f":{size}" for size in sizes(file)))
        ],
    }
    return {f"{kind} {line}" for kind, lines in kinds.items() for line in lines}


def json_fields(folder):
    """The top level of what each command prints, or of a list's first entry."""
    small = f"--config gpt2:tiny {' '.join(flags(write_text(folder / 'text.jsonl').name, train__steps=2))}"
    runs = [(n, d, 2 + 400 / n**0.3 + 400 / d**0.3) for n in (1e7, 1e8, 1e9) for d in (1e9, 1e10, 1e11)]
    (folder / "runs.csv").write_text(
        "parameters,tokens,loss\n" + "".join(f"{n},{d},{x}\n" for n, d, x in runs)
    )
    run(f"t5x-lite train {small} --workdir run", folder)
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
        "sweep --config sweeps/isoflop:tiny --config.data.train=text.jsonl --config.tokenizer.path=vocabulary "
        "--workdir sweep --dry-run",
        "fit runs.csv",
        "report run",
        "attention run --text Ba",
    ]:
        result = json.loads(run(f"t5x-lite {command} --json", folder).stdout)
        fields = result[0] if isinstance(result, list) else result
        yield from (f"json {command.split()[0]} {field}" for field in fields)


def pinned(*, of_json):
    lines = PINNED.read_text(encoding="utf-8").splitlines()
    return {line for line in lines if line.startswith("json ") == of_json}


def assert_pinned(found, pins):
    assert sorted(pins - found) == [], "these were released, and have gone or changed"
    assert sorted(found - pins) == [], "these are new: run `python -m tests.test_public_surface`"


def test_the_names_are_those_pinned():
    assert_pinned(surface(), pinned(of_json=False))


@pytest.mark.slow
def test_the_json_fields_are_those_pinned(tmp_path):
    assert_pinned(set(json_fields(tmp_path)), pinned(of_json=True))


def test_the_docs_name_all_that_python_exports():
    page = (PINNED.parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
    assert [name for name in t5x_lite.__all__ if f"`{name}" not in page] == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = {*PINNED.read_text(encoding="utf-8").splitlines(), *surface(), *json_fields(Path(scratch))}
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8")

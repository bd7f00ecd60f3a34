"""A run may come from anyone, so a `module:Class` in its config is imported only if the user names it too."""

import ast
import inspect
import json
import re
import shlex
import sys
import textwrap
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from t5x_lite.config.layers import Leftover, Tree
from t5x_lite.errors import InputError, located
from t5x_lite.io.cache import digest_of
from t5x_lite.models.parts import PARTS

REWARD_KEY = "objective.reward"

_NAME = re.compile(r"[\w.]+:\w+")
# A task of lm-evaluation-harness may name functions beside its file.
_TASK_FILE = re.compile(r"""[^\s,'"\[\]]+\.ya?ml""")
_FILES_OR_CODE = ("data.train", "data.eval", "objective.pretraining_data", REWARD_KEY)
_NAMING_KEYS = (
    ".name",
    "optimizer.schedule",
    *(f".{part}" for part in PARTS),  # of `model`, or of a second network's keys
)


def is_shipped(name: str) -> bool:
    """Tells whether a `module:Class` is part of this package's `contrib`, and so needs no one's trust."""
    return name.startswith("t5x_lite.contrib.")


def refuse_unasked(tree: Tree, asked: Tree) -> None:
    """Refuses outside code that the user has not named.

    `asked` holds the user's own layers, and `tree` those together with a stored config's.
    """
    # An override that holds JSON is still one string here, so names are also looked for inside the text.
    allowed = set(_NAME.findall(repr(asked))) | _named_in(asked)
    allowed |= set(_TASK_FILE.findall(repr(asked)))
    unasked = {key: value for key, value in naming_code(tree).items() if _names(key, value) - allowed}
    if unasked:
        names = sorted({name for key, value in unasked.items() for name in _names(key, value)} - allowed)
        raise InputError(
            f"The stored config names code from outside t5x-lite: {', '.join(names)}. "
            f"If you trust it to run, add {' '.join(_flag(*entry) for entry in unasked.items())}"
        )


@contextmanager
def located_in_outside_code(tree: Tree) -> Iterator[None]:
    """Explains the errors of outside code.

    An error that passes through a module that `tree` names is its author's, and is told by its line.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        files = {
            getattr(sys.modules.get(name.partition(":")[0]), "__file__", None) for name in _named_in(tree)
        }
        if not any(frame.filename in files for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise InputError(located(error, lambda frame: frame.filename in files)) from error


def naming_flags(tree: Tree) -> list[str]:
    """Returns what a command needs, to open a run that has this config."""
    return [_flag(*entry) for entry in naming_code(tree).items()]


def naming_code(tree: Tree) -> Tree:
    """Returns the values, by dotted key, that would import a module."""
    return {key: value for key, value in keys_of(tree).items() if _names(key, value)}


def code_fingerprints(tree: Tree) -> dict[str, str]:
    """Returns a digest of each class or function that a built config names. Comments and layout do not count."""
    found = {}
    for name in sorted(_named_in(tree)):
        module, _, attribute = name.partition(":")
        # It may not be loaded, or may have been made without a source file.
        with suppress(KeyError, AttributeError, OSError, TypeError):
            source = textwrap.dedent(inspect.getsource(getattr(sys.modules[module], attribute)))
            found[f"code of {name}"] = digest_of(_outline(ast.parse(source)))
    return found


def _outline(node: object) -> object:
    """Returns a syntax tree as plain data. `ast.dump` and `ast.unparse` both differ between versions of Python."""
    if isinstance(node, ast.JoinedStr):  # Python 3.12 leaves empty pieces in an f-string
        return ["JoinedStr", _outline([each for each in node.values if getattr(each, "value", None) != ""])]
    if isinstance(node, ast.AST):
        fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]
    return [_outline(each) for each in node] if isinstance(node, list) else repr(node)


def keys_of(tree: Tree) -> Tree:
    """Returns each `section.key` with its value whole, as a flag would set it."""
    return {
        f"{section}.{name}": value.value if isinstance(value, Leftover) else value
        for section, keys in tree.items()
        if isinstance(keys, Mapping)
        for name, value in keys.items()
    }


def _named_in(tree: Tree) -> set[str]:
    return {name for entry in keys_of(tree).items() for name in _names(*entry)}


def _flag(key: str, value: Any) -> str:
    return shlex.quote(f"--config.{key}={value if isinstance(value, str) else json.dumps(value)}")


def _names(key: str, value: Any) -> set[str]:
    if isinstance(value, Mapping):
        return {name for inner, entry in value.items() for name in _names(f"{key}.{inner}", entry)}
    if isinstance(value, list | tuple):
        return {name for entry in value for name in _names(key, entry)}
    if isinstance(value, str) and key.startswith("eval.probes.") and key.endswith(".tasks"):
        return set(_TASK_FILE.findall(value))
    if not isinstance(value, str) or ":" not in value:
        return set()
    if key == "objective.name" and is_shipped(value):
        return set()
    if key.startswith("train.callbacks"):  # only `train` imports these, and no new run inherits them
        return set()
    if key.removeprefix("train.stages.").startswith(_FILES_OR_CODE) and key != "objective.reward_label":
        is_code = _NAME.fullmatch(value) and not value.startswith("tfds:") and not Path(value).exists()
        return {value} if is_code else set()
    return {value} if key.endswith(_NAMING_KEYS) else set()

import re
import sys

import pytest

from t5x_lite.config.validate import to_tree
from t5x_lite.errors import InputError
from tests.config.typing_in import typed
from tests.runs import small, synthetic_run

PARTS = """
from dataclasses import dataclass
import numpy as np
from t5x_lite import Objective, WindowSpec, key

class Unplaced(Objective):
    def window(self, setup):
        return WindowSpec(setup.length)

    def example(self, draw, setup):
        row = np.resize(draw.window.tokens, setup.length)
        return {"inputs": row, "targets": row, "token_weights": np.ones(setup.length)}

@dataclass(frozen=True, kw_only=True)
class Mine(Unplaced):
    layouts = ("decoder",)
    rate: float = key(0.5, "A share.", le=1)

class Undecorated(Mine):
    size: int = key(1, "A size.")

class Unfinished(Objective):
    layouts = ("decoder",)
"""


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    (tmp_path / "my_parts.py").write_text(PARTS)
    (tmp_path / "my_broken.py").write_text("\nimport not_installed_anywhere")
    (tmp_path / "my_failing.py").write_text("1 / 0")
    (tmp_path / "my_unparsed.py").write_text("\n\nclass :")
    (tmp_path / "my_exiting.py").write_text("raise SystemExit(2)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    yield
    sys.modules.pop("my_parts", None)


def test_a_class_in_the_current_folder_is_found_and_stored_by_its_name():
    stored = to_tree(typed("objective.name=my_parts:Mine", "objective.rate=0.25"))["objective"]
    assert (stored["name"], stored["rate"]) == ("my_parts:Mine", 0.25)


def test_its_keys_are_checked_like_any_other():
    with pytest.raises(InputError, match=r"objective\.rate cannot be 2\.0"):
        typed("objective.name=my_parts:Mine", "objective.rate=2")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_part:Mine", "must be in the current folder, installed, or on PYTHONPATH"),
        ("my_parts:Mien", "my_parts has no Mien. Did you mean Mine?"),
        ("copy:Mine", "copy.py, has no Mine nor any other Objective"),
        ("my_exiting:Mine", "my_exiting.py, line 1: SystemExit"),
        ("my_parts.py:Mine", "not of the form module:Class"),
        ("folder/my_parts:Mine", "not of the form module:Class"),
        ("my_parts:key", "must subclass Objective"),
        ("my_parts:Unfinished", "does not define example, window"),
        ("my_parts:Unplaced", "does not define layouts"),
        ("my_parts:Undecorated", "needs @dataclass(frozen=True, kw_only=True)"),
        ("my_broken:Mine", "my_broken.py, line 2: ModuleNotFoundError"),
        ("my_failing:Mine", "my_failing.py, line 1: ZeroDivisionError"),
        ("my_unparsed:Mine", "my_unparsed:Mine: SyntaxError: invalid syntax (my_unparsed.py, line 3)"),
    ],
)
def test_a_class_that_cannot_serve_is_explained(name, message):
    with pytest.raises(InputError, match=re.escape(message)):
        typed(f"objective.name={name}")


LION = """
import optax
from t5x_lite import Optimizer

class Lion(Optimizer):
    def direction(self, weight):
        return optax.scale_by_lion()
"""


@pytest.mark.slow
def test_an_optimizer_of_ones_own_lowers_the_loss(tmp_path):
    (tmp_path / "my_parts.py").write_text(LION)
    losses, _ = synthetic_run(small(optimizer__name="my_parts:Lion", optimizer__learning_rate=0.02), steps=6)
    assert losses[-1] < losses[0] - 0.3

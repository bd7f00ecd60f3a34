import io
import json
import sys

import pytest

from t5x_lite.cli.main import main
from t5x_lite.inference.generate import filled_in


def generate(capsys, *words):
    code = main(["generate", *map(str, words)])
    return code, *capsys.readouterr()


def test_prompts_come_from_flags_and_standard_input_and_a_cut_is_explained(finished_run, capsys, monkeypatch):
    long = "Kiba dolu mesa tive ro."
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{long}\r\n".encode())))
    lengths = "--min-new-tokens=30", "--max-new-tokens=30"
    code, out, err = generate(capsys, finished_run, "--prompt", "", "--file", "-", *lengths, "--json")
    assert code == 0, err
    empty, cut = json.loads(out)
    assert (empty["prompt"], cut["prompt"]) == ("", long)
    assert len(cut["tokens"]) < len(empty["tokens"]) == 30
    assert cut["text"] and not cut["text"].startswith(long)
    assert "Cut short, since the model has learned only 32 positions: prompt 2." in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt=a", "--top-p=2"], "top_p cannot be 2"),
        (["--prompt=a", "--beams=many"], "beams cannot be"),
        (["--prompt=a", "--early-stopping=soon"], "early_stopping cannot be"),
        (["--file=missing.txt"], "There is no file missing.txt"),
    ],
)
def test_mistakes_are_named_before_the_model_is_opened(capsys, flags, message):
    code, _, err = generate(capsys, "./no-such-model", *flags)
    assert code == 2
    assert message in err


def test_blanks_are_shown_filled_in():
    answer = "<extra_id_0> dog<extra_id_1> the<extra_id_2> extra<extra_id_0> again"
    assert filled_in("A <extra_id_0> in <extra_id_1> park", answer) == "A [dog] in [the] park"

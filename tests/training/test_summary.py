import json

import pytest

from t5x_lite.training.feed.corpus import open_data
from t5x_lite.training.feed.opening import open_for_training
from t5x_lite.training.summary import _epochs
from tests.runs import small


@pytest.mark.parametrize(
    ("count", "words"), [(1.0, "1 epoch"), (1.004, "1 epoch"), (0.5, "0.5 epochs"), (1234.5, "1,234 epochs")]
)
def test_epochs_are_counted_as_they_are_shown(count, words):
    assert _epochs(count) == words


@pytest.mark.parametrize(("kind", "warns"), [("wordpiece", True), ("byte_bpe", False)])
def test_text_that_the_tokenizer_cannot_spell_gets_a_warning(text_file, tmp_path, caplog, kind, warns):
    latin = small(text=text_file, tokenizer__kind=kind)
    tokenizer = open_data(latin).tokenizer
    open_for_training(latin, tokenizer).check(rows=4)
    assert "unknown to the tokenizer" not in caplog.text
    russian = tmp_path / "russian.jsonl"
    russian.write_text("".join(json.dumps({"text": "Это текст. " * count}) + "\n" for count in range(1, 60)))
    open_for_training(small(text=russian), tokenizer).check(rows=4)
    assert ("unknown to the tokenizer" in caplog.text) == warns

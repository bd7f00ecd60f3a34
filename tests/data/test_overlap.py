from pathlib import Path

import pytest

from t5x_lite.data.inputs import Inputs
from t5x_lite.data.settings import DataSettings
from tests.data.corpora import distinct_documents, open_with, stored_documents, write_documents
from tests.data.sources.write_fixtures import FIXTURES

pytestmark = pytest.mark.usefixtures("empty_cache")

DOCUMENTS = distinct_documents([10] * 200)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_documents(tmp_path / "text/train.jsonl", DOCUMENTS[:100])
    write_documents(tmp_path / "text/valid.jsonl", DOCUMENTS[100:])
    (tmp_path / "link").symlink_to("text")


@pytest.mark.parametrize("held_out", ["text/valid.jsonl", "link/v*", {"a": "./text/../text/valid.jsonl"}])
def test_what_data_eval_names_is_not_trained_on(held_out, numbered_words, small_shards, caplog):
    corpus = open_with(numbered_words, "text", eval=held_out, workers=1)
    assert [stored_documents(store) for store in corpus.stores.values()] == [DOCUMENTS[:100], DOCUMENTS[100:]]
    assert "WARNING" not in caplog.text


def test_a_file_that_a_list_reaches_twice_is_read_once(numbered_words):
    corpus = open_with(numbered_words, ("text", "link/valid.jsonl", "text/*"))
    assert stored_documents(corpus.stores["train"]) == DOCUMENTS


def pages(rows):
    return f"{FIXTURES}/pages:train[{rows}]"


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"train": "text"}, "also valid.jsonl"),
        ({"train": "text/t*", "eval": "link/t*"}, "data.train and data.eval both read train.jsonl"),
        ({"train": pages(":20"), "eval": pages("19:")}, "data.train and data.eval both read pages-train"),
        ({"train": pages(":20"), "eval": pages("20:")}, None),
        ({"train": {"a": pages(":20"), "b": pages("10:")}}, "data.train.a and data.train.b both read"),
        ({"train": {"a": pages(":20"), "b": pages("20:")}}, None),
        ({"train": {"a": pages(":20"), "b": pages("10:")}, "held_out": 0}, None),
    ],
)
def test_a_leak_that_cannot_be_mended_is_warned_of(keys, warning, caplog):
    Inputs(DataSettings(**keys))
    assert warning in caplog.text if warning else "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("train", "held_out", "warnings"),
    [
        ("store", "store", 1),
        ("store", "text/t*", 1),
        ("text/t*", "store", 1),
        ("text/t*", "text/t*", 1),
        ("store", "text/v*", 0),
    ],
)
def test_a_store_that_is_trained_on_and_scored_is_warned_of_once(
    train, held_out, warnings, numbered_words, caplog
):
    Path("store").symlink_to(open_with(numbered_words, "text/train.jsonl").stores["train"].folder)
    open_with(numbered_words, train, eval=held_out)
    assert caplog.text.count("text that is trained on") == warnings

"""Whatever a file holds, a reader gives examples or an InputError."""

import json
import random

import pytest

from t5x_lite.data.labelled import labels
from t5x_lite.data.labelled.classes import read_labelled
from t5x_lite.data.labelled.pairs import read_pairs
from t5x_lite.data.labelled.questions import read_questions
from t5x_lite.data.labelled.tagged import find_tags, read_tagged, tag_ids
from t5x_lite.errors import InputError
from tests.data.labelled import test_questions, test_tagged
from tests.data.labelled.files import PLAIN, SKIPPING, saved

FORMS = test_questions.FORMS | test_tagged.FORMS
FORMS |= {
    "a.csv": "id,text,label\n1,It is fine.,1\n2,It is not.,0.5\n",
    "a.jsonl": [{"source": ["It is."], "target": "Es ist.", "text": "It is.", "label": n} for n in (0, 1)],
}
BYTES = [b"", b"\n", b"\n\n", b"\t", b",", b'"', b"[", b"{", b"#", b"\xff", b"\0", b" ", "²".encode(), b"-1"]
VALUES = [
    None,
    True,
    -1,
    1e999,
    10**30,
    "",
    " ",
    "\ud800",
    "²",
    "[1",
    [],
    [[]],
    [None],
    {},
    {"text": 3},
    [{}],
]


def with_other_bytes(content, rng):
    place = rng.randrange(len(content))
    return content[:place] + rng.choice(BYTES) + content[place + rng.choice([0, 1, 1, 8, 999]) :]


def with_another_value(value, rng):
    if not isinstance(value, list | tuple | dict) or not value or rng.random() < 0.15:
        return rng.choice(VALUES)
    copy = dict(value) if isinstance(value, dict) else list(value)
    place = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[place] = with_another_value(copy[place], rng)
    return copy


def classes(sources, settings):
    examples = read_labelled(sources, settings)
    if labels.are_scores(examples):
        return labels.scores(examples)
    return labels.label_ids(examples, labels.find_labels(examples))


def tags(sources, settings):
    sentences = read_tagged(sources, settings)
    return tag_ids(sentences, find_tags(sentences))


@pytest.mark.parametrize("name", FORMS)
def test_damage_gives_examples_or_names_the_file(tmp_path, name, rounds=8):
    rng, form = random.Random(name), FORMS[name]
    for _ in range(rounds):
        if isinstance(form, str):
            content = with_other_bytes(form.encode(), rng)
        else:
            content = with_another_value(form, rng)
            content = content if isinstance(content, list) else json.dumps(content)
        sources = saved(tmp_path, name, content)
        for reader in (classes, tags, read_pairs, read_questions):
            try:
                assert len(reader(sources, rng.choice([PLAIN, SKIPPING])))
            except InputError as error:
                assert name in str(error)

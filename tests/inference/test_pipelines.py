"""What we train gives our predictions in Transformers, once exported."""

import numpy as np
import pytest

from t5x_lite import load_model, train
from tests.hub.folders import classify
from tests.inference.heads import ONE_DEVICE, TEXTS, folder_of  # noqa: F401
from tests.labelled import MOODS, WRITERS, sentences, small_task, write_lines

pytestmark = pytest.mark.slow

UNSEEN = list(sentences(24, seed=1))
NEW_TEXTS = [" ".join(words) for words, _, _ in UNSEEN]


def tuned(preset, task, folder, data=None, **overrides):
    """Our model, and the folder that it was exported to."""
    data = data or WRITERS[task](folder)
    train(small_task(preset, task, str(data), train__epochs=12, **overrides), folder / "run")
    model = load_model(folder / "run", overrides=ONE_DEVICE)
    model.export(folder / "out")
    return model, str(folder / "out")


@pytest.mark.parametrize(("family", "untrained_head"), [("bert", None), ("gpt2", "none"), ("t5", "tanh")])
def test_labels(family, untrained_head, folder_of, tmp_path):  # noqa: F811
    from transformers import pipeline

    if untrained_head:
        folder = folder_of(family, task=classify(untrained_head, tuple(MOODS)), num_layers=1)
        model = load_model(folder, overrides=ONE_DEVICE)
    else:
        model, folder = tuned(f"{family}:tiny", "classify", tmp_path)
    inputs = [*NEW_TEXTS, *zip(NEW_TEXTS[:4], NEW_TEXTS[4:8], strict=True)]
    ours = model.predict(inputs)
    asked = [each if isinstance(each, str) else {"text": each[0], "text_pair": each[1]} for each in inputs]
    for mine, theirs in zip(ours, pipeline("text-classification", folder)(asked, top_k=None), strict=True):
        assert mine["label"] == theirs[0]["label"]
        assert mine["probabilities"] == pytest.approx(
            {each["label"]: each["score"] for each in theirs}, abs=1e-4
        )
    assert np.std([result["probabilities"]["glad"] for result in ours]) > 1e-3

    right = np.mean([result["label"] == label for result, (_, label, _) in zip(ours, UNSEEN, strict=False)])
    held_out = WRITERS["classify"](tmp_path, "unseen", count=24, seed=1)
    assert load_model(folder, overrides=ONE_DEVICE).evaluate(held_out)["accuracy"] == pytest.approx(right)


def test_scores(tmp_path):
    from transformers import pipeline

    rows = ({"text": " ".join(words), "score": len(words) / 2 + 0.1} for words, _, _ in sentences(400))
    model, folder = tuned("roberta:tiny", "classify", tmp_path, write_lines(tmp_path / "scores.jsonl", rows))
    ours = [result["score"] for result in model.predict(NEW_TEXTS)]
    assert np.std(ours) > 0.01
    theirs = [result["score"] for result in pipeline("text-classification", folder)(NEW_TEXTS)]
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_entities(tmp_path):
    from transformers import pipeline

    # With any other kind, the pipeline only guesses where words start.
    model, folder = tuned("bert:tiny", "tag", tmp_path, tokenizer__kind="wordpiece")
    ours = [result["entities"] for result in model.predict(NEW_TEXTS)]
    assert sum(map(len, ours)) > 10
    theirs = pipeline("token-classification", folder, aggregation_strategy="first")(NEW_TEXTS)
    for text, mine, others in zip(NEW_TEXTS, ours, theirs, strict=True):
        spans = [
            (each["entity_group"], text[each["start"] : each["end"]].strip(), each["end"]) for each in others
        ]
        assert [(each["label"], each["text"], each["end"]) for each in mine] == spans
        assert [each["score"] for each in mine] == pytest.approx([each["score"] for each in others], abs=1e-4)


def test_answers(tmp_path):
    """Transformers 5 has no pipeline for them, so the best span is found from its logits."""
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    model, folder = tuned("bert:tiny", "extractive_qa", tmp_path)
    tokenizer, reference = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForQuestionAnswering.from_pretrained(folder),
    )
    for text, result in zip(NEW_TEXTS, model.predict([("how", text) for text in NEW_TEXTS]), strict=True):
        encoded = tokenizer("how", text, return_tensors="pt")
        output, inside = (
            reference(**encoded),
            [place for place, of in enumerate(encoded.sequence_ids()) if of == 1],
        )
        spans = [(start, end) for start in inside for end in inside if start <= end]
        start, end = max(
            spans, key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]]
        )
        assert (
            result["answer"]
            == text[encoded.token_to_chars(start).start : encoded.token_to_chars(end).end].strip()
        )


def test_masks_and_embeddings(folder_of):  # noqa: F811
    from transformers import AutoModel, pipeline

    folder = folder_of("distilbert")
    model, filler = load_model(folder, overrides=ONE_DEVICE), pipeline("fill-mask", folder)
    text = f"{filler.tokenizer.mask_token} happy{filler.tokenizer.mask_token} gloomy"
    for mine, theirs in zip(model.predict(text)[0]["masks"], filler(text), strict=True):
        assert [each["id"] for each in mine] == [each["token"] for each in theirs]
        assert [each["probability"] for each in mine] == pytest.approx(
            [each["score"] for each in theirs], abs=1e-5
        )

    states = AutoModel.from_pretrained(folder)(**filler.tokenizer(TEXTS[0], return_tensors="pt"))[0][
        0
    ].detach()
    for pooling, expected in {"mean": states.mean(0), "first": states[0], "last": states[-1]}.items():
        found = model.predict(TEXTS[0], job="embed", pooling=pooling)[0]["embedding"]
        np.testing.assert_allclose(found, expected, atol=1e-4)

"""Our evaluation of packed rows, against Transformers on each example alone."""

import numpy as np
import pytest

from t5x_lite import train
from t5x_lite.cli.main import main
from tests.labelled import sentences, small_task, write_lines

pytestmark = pytest.mark.slow


def trained(tmp_path, preset, config, record, **keys):
    """A few steps' metrics, the exported folder, and the held-out records."""
    train_records, held_out = (
        [record(" ".join(words), label) for words, label, _ in sentences(*part)]
        for part in ((400, 0), (21, 1))
    )
    keys = {"train__epochs": 1} | keys
    keys |= {
        "data__eval": str(write_lines(tmp_path / "dev.jsonl", held_out)),
        "eval__best": None,
        "data__length": 64,
    }
    experiment = small_task(preset, config, write_lines(tmp_path / "train.jsonl", train_records), **keys)
    metrics = train(experiment, tmp_path / "run").metrics
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 0
    return metrics, tmp_path / "out", held_out


@pytest.mark.parametrize(
    ("preset", "regression"), [("bert:tiny", False), ("gpt2:tiny", True), ("bart:tiny", False)]
)
def test_a_classifier_of_pairs_has_their_loss(tmp_path, preset, regression):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def record(text, label):
        return {
            "sentence1": text,
            "sentence2": text[::-1][:5].strip(),
            "label": len(text) / 7 if regression else label,
        }

    metrics, folder, held_out = trained(tmp_path, preset, "classify", record)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    for each in held_out:
        label = torch.tensor([each["label"] if regression else model.config.label2id[each["label"]]])
        losses.append(
            model(
                **tokenizer(each["sentence1"], each["sentence2"], return_tensors="pt"), labels=label
            ).loss.item()
        )
    assert metrics["eval_loss"] == pytest.approx(np.mean(losses), rel=1e-4)


def test_an_encoder_decoder_has_their_loss_and_their_texts(tmp_path):
    transformers, sacrebleu = pytest.importorskip("transformers"), pytest.importorskip("sacrebleu")
    keys = {
        "objective__template": "mood: ",
        "objective__metrics": ["bleu"],
        "objective__target_length": 32,
        "train__epochs": 5,
    }
    metrics, folder, held_out = trained(
        tmp_path,
        "t5:tiny",
        "text_to_text",
        lambda text, label: {"source": text, "target": f"happy or gloomy happy {label}"},
        **keys,
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer, losses, counts, texts = transformers.AutoTokenizer.from_pretrained(folder), [], [], []
    for each in held_out:
        batch = tokenizer(f"mood: {each['source']}", text_target=each["target"], return_tensors="pt")
        losses.append(model(**batch).loss.item())
        counts.append(batch["labels"].numel())
        texts.append(
            tokenizer.decode(
                model.generate(batch["input_ids"], max_new_tokens=32)[0], skip_special_tokens=True
            )
        )
    assert metrics["eval_loss"] == pytest.approx(np.average(losses, weights=counts), rel=1e-4, abs=1e-6)
    bleu = sacrebleu.corpus_bleu(texts, [[each["target"] for each in held_out]]).score
    assert metrics["eval_bleu"] == pytest.approx(bleu / 100) and bleu > 10

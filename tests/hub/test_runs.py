"""Runs go out to Transformers, and published models come in to be trained on."""

import json

import pytest

import t5x_lite
from t5x_lite.cli.main import main
from t5x_lite.experiment.export import export
from t5x_lite.pretrained.opening import open_model
from t5x_lite.tokenizers.loading import load_tokenizer
from tests.hub.conftest import VOCAB_SIZE
from tests.hub.folders import SMALL, arrays_of
from tests.hub.parity import UNOPTIMIZED, Probe, assert_close, load_whole

pytestmark = pytest.mark.slow

TEXTS = ["Two  spaces,\na line\tand a tab.", "Größe, 中文, ภาษา and 🙂"]
BRIEF = {"train.steps": 2, "train.batch_size": 2, "mesh.data": 1, "eval.max_examples": 2}


@pytest.mark.exhaustive(
    but=[
        "t5-Seq2SeqLM-t5",
        "bert-PreTraining-bert",
        "modern_encoder-MaskedLM-eurobert",
        "modern_decoder-CausalLM-llama",
        "gpt2-CausalLM-gpt2",
    ]
)
@pytest.mark.parametrize(
    ("family", "auto_class", "model_type"),
    [
        ("t5", "Seq2SeqLM", "t5"),
        ("mt5", "Seq2SeqLM", "t5"),
        ("bart", "Seq2SeqLM", "bart"),
        ("bert", "PreTraining", "bert"),
        ("roberta", "MaskedLM", "roberta"),
        ("xlm_roberta", "MaskedLM", "xlm-roberta"),
        ("albert", "PreTraining", "albert"),
        ("electra", "PreTraining", "electra"),
        ("distilbert", "MaskedLM", "distilbert"),
        ("gpt1", "CausalLM", "openai-gpt"),
        ("gpt2", "CausalLM", "gpt2"),
        ("gptj", "CausalLM", "gptj"),
        ("llama", "CausalLM", "llama"),
        ("modern_encoder", "MaskedLM", "eurobert"),
        ("modern_decoder", "CausalLM", "llama"),
        ("modern_encoder_decoder", "Seq2SeqLM", "t5"),
    ],
)
def test_a_tiny_run_loads_with_the_auto_classes(family, auto_class, model_type, text_file, tmp_path):
    import transformers

    data = {"data.train": str(text_file), "tokenizer.vocab_size": 500, "train.xla_flags": UNOPTIMIZED}
    wide_start = {"model.init_std": 0.2}  # for logits that are far from 0
    if family == "modern_encoder_decoder":  # µP already enlarges a model that is narrower than its base
        wide_start = {}
    keys = SMALL | BRIEF | data | wide_start
    experiment = t5x_lite.load_config(f"{family}:tiny", overrides=keys)
    t5x_lite.train(experiment, tmp_path / "run")
    run, out = open_model(str(tmp_path / "run")), tmp_path / "out"
    export(run, out)

    model, report = load_whole(getattr(transformers, f"AutoModelFor{auto_class}"), out)
    assert model.config.model_type == model_type
    assert all("pooler" in name for name in report["unexpected_keys"])
    probe = Probe(run)
    assert_close(probe.ours(), probe.theirs(model))
    if family == "electra":
        generator, _ = load_whole(transformers.AutoModelForMaskedLM, out / "generator")
        assert_close(probe.ours("generator"), probe.theirs(generator))

    ours, theirs = load_tokenizer(run.tokenizer_path), transformers.AutoTokenizer.from_pretrained(out)
    assert theirs(TEXTS, add_special_tokens=False)["input_ids"] == [ours.encode(text) for text in TEXTS]
    if model.can_generate():
        assert model.generate(**theirs(TEXTS[0], return_tensors="pt"), max_new_tokens=2).shape[1] >= 2


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        ("distilbert/distilbert-base-uncased", "MaskedLM"),
        ("distilbert/distilgpt2", "CausalLM"),
        ("google/flan-t5-small", "Seq2SeqLM"),
    ],
)
def test_published_weights(name, auto_class):
    import transformers

    probe = Probe(open_model(name))
    reference, _ = load_whole(getattr(transformers, f"AutoModelFor{auto_class}"), name)
    assert_close(probe.ours(), probe.theirs(reference), tolerance=1e-3)


def test_continued_pretraining_with_new_words_resumes_without_its_origin(
    exported, text_file, tmp_path, capsys
):
    before, folder = exported("distilbert:tiny")
    keys = BRIEF | {"init_from": folder, "data.train": text_file, "tokenizer.add_tokens": "kinase,ligand"}
    command = ["train", "--workdir", str(tmp_path / "run"), *(f"--config.{k}={v}" for k, v in keys.items())]
    assert main(["evaluate", str(folder), f"--config.data.eval={text_file}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] > 0
    assert main(command) == 0
    assert "Export    to Transformers as DistilBertForMaskedLM" in capsys.readouterr().err
    folder.rename(tmp_path / "moved")
    assert main([*command, "--config.train.steps=3"]) == 0

    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 0
    after = arrays_of(open_model(str(tmp_path / "out")))
    assert len(after["model.embedding.table"]) == len(after["model.head.bias"]) == VOCAB_SIZE + 2
    name = "model.encoder.layers.mlp.up.kernel"
    assert 0 < abs(after[name] - before[name]).max() < 1e-3
    assert load_tokenizer(tmp_path / "out").encode("kinase") == [VOCAB_SIZE]

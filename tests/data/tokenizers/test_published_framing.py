"""A published tokenizer frames and splits text as its files say."""

import json
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers.processors import TemplateProcessing

from t5x_lite.data.tokenizers.frames import frame_for
from t5x_lite.data.tokenizers.loading import load_tokenizer

WORDS = ["<s>", "</s>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "e", "é", "中", "文", "##文"]
IDS = {word: i for i, word in enumerate(WORDS)}
ENDS = {"bos_token": "<s>", "eos_token": "</s>"}


def publish(folder, single=None, pair=None, model=None, **config):
    """With no template, the vocabulary is in vocab.txt alone."""
    if single is None:
        (folder / "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    else:
        backend = tokenizers.BertWordPieceTokenizer(IDS)
        backend.post_processor = TemplateProcessing(single, pair, list(IDS.items()))
        backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps(model or {}))
    return load_tokenizer(folder)


def framed(tokenizer, layout, *texts, token_types=0):
    frame = frame_for(tokenizer, SimpleNamespace(layout=layout, decoder_start="pad", token_types=token_types))
    return " ".join(map(tokenizer.piece, frame.fit(tokenizer.encode_batch(texts), 16).ids))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"single": "[CLS] $A [SEP]"}, "[CLS] a [SEP] b [SEP]"),
        ({"tokenizer_class": "BertTokenizer"}, "[CLS] a [SEP] b [SEP]"),
        ({"model": {"model_type": "big_bird"}}, "[CLS] a [SEP] b [SEP]"),
        ({"single": "<s> $A </s>"}, "<s> a </s> </s> b </s>"),
    ],
)
def test_cls_and_sep_win_where_they_frame_the_text(keys, expected, tmp_path):
    tokenizer = publish(tmp_path, **keys, **ENDS, cls_token="[CLS]", sep_token="[SEP]")
    tokenizer.save(tmp_path / "copy")
    for each in (tokenizer, load_tokenizer(tmp_path / "copy")):
        assert framed(each, "encoder", "a", "b") == expected

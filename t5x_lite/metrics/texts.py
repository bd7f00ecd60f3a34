"""Metrics of generated text: BLEU from sacreBLEU, and ROUGE from Google's rouge-score."""

import importlib.util
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace

from t5x_lite.errors import InputError, suggest

References = Sequence[Sequence[str]]

_MODULES = {"bleu": "sacrebleu", **dict.fromkeys(("rouge1", "rouge2", "rougeL"), "rouge_score")}
NAMES = ("exact_match", *_MODULES)

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if name not in NAMES:
            raise InputError(f"objective.metrics has {name!r}, which is no metric. {suggest(name, NAMES)}")
        if name in _MODULES and importlib.util.find_spec(_MODULES[name]) is None:
            raise InputError(
                f"The metric {name} needs the eval extra. Run `pip install 't5x-lite[eval]'`, or set "
                "objective.metrics=exact_match."
            )


def text_metrics(names: Sequence[str], predicted: Sequence[str], references: References) -> dict[str, float]:
    """Each prediction has one reference or more."""
    check_installed(names)
    measures = {"exact_match": _exact_match, "bleu": _bleu}
    return {
        name: measures[name](predicted, references)
        if name in measures
        else _rouge(name, predicted, references)
        for name in names
    }


def _exact_match(predicted: Sequence[str], references: References) -> float:
    return fmean(
        text.split() in [reference.split() for reference in own]
        for text, own in zip(predicted, references, strict=True)
    )


def _bleu(predicted: Sequence[str], references: References) -> float:
    import regex
    from sacrebleu.metrics import BLEU

    # The usual tokenizer would take a whole Chinese or Thai sentence for one word.
    text = "".join(own[0] for own in references)
    unspaced, chinese = (len(regex.findall(f"[{script}]", text)) for script in (_UNSPACED, r"\p{Han}"))
    tokenizer = "13a" if 3 * unspaced <= len(text) else "zh" if chinese > 0.9 * unspaced else "char"
    # `force` only silences its warning about texts that end in " .".
    bleu = BLEU(tokenize=tokenizer, force=True).corpus_score(predicted, list(zip_longest(*references)))
    return min(bleu.score / 100, 1.0)


def _rouge(name: str, predicted: Sequence[str], references: References) -> float:
    """The mean F-measure against the nearest reference, without stemming."""
    import regex
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops all but a-z and 0-9, so that Russian scores 0. On those two this one agrees.
    word = regex.compile(rf"(?V1)[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")
    scorer = RougeScorer([name], tokenizer=SimpleNamespace(tokenize=lambda text: word.findall(text.lower())))
    return fmean(
        scorer.score_multi(own, text)[name].fmeasure for text, own in zip(predicted, references, strict=True)
    )

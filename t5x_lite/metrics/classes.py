"""Metrics of labels, and of scores."""

import math

import numpy as np
from numpy.typing import ArrayLike


def class_metrics(predicted: ArrayLike, gold: ArrayLike, labels: int) -> dict[str, float]:
    """With two labels `f1` is that of the second. With more, it is the mean over those that occur."""
    predicted, gold = np.asarray(predicted, np.int64), np.asarray(gold, np.int64)
    said, true, right = (
        np.bincount(ids, minlength=labels).astype(float) for ids in (predicted, gold, gold[predicted == gold])
    )
    count, f1 = len(gold), 2 * right / np.maximum(said + true, 1)
    spread = math.sqrt((count**2 - said @ said) * (count**2 - true @ true))
    return {
        "accuracy": float(right.sum() / count),
        "f1": float(f1[1] if labels == 2 else f1[said + true > 0].mean()),
        "matthews": float((count * right.sum() - said @ true) / spread) if spread else 0.0,
    }


def score_metrics(predicted: ArrayLike, gold: ArrayLike) -> dict[str, float]:
    """A side that never varies, or is not finite, has a correlation of 0."""
    from scipy import stats

    sides = np.asarray(predicted, float), np.asarray(gold, float)
    if not all(np.isfinite(side).all() and np.ptp(side) for side in sides):
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": float(stats.pearsonr(*sides).statistic),
        "spearman": float(stats.spearmanr(*sides).statistic),
    }

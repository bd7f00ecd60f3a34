"""A fitted number with its uncertainty, and the explanation that stands in for one."""

from typing import NamedTuple

import numpy as np

RESAMPLES = 1000


class NoFit(Exception):
    """The runs cannot give this number. The message says why, and which runs would help."""


def there_are(count: int) -> str:
    return "there is 1" if count == 1 else f"there are {count}"


class Estimate(NamedTuple):
    """`low` and `high` enclose 95% of the bootstrap's resamples."""

    value: float
    low: float
    high: float
    standard_error: float

    @classmethod
    def of(cls, fits: np.ndarray) -> "Estimate":
        """From the fit to the runs themselves, followed by the fits to their resamples."""
        value, resampled = float(fits[0]), fits[1:]
        low, high = np.percentile(resampled, [2.5, 97.5])
        return cls(value, min(float(low), value), max(float(high), value), float(resampled.std()))

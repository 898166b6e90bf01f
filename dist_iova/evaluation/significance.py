"""Intervals and paired tests over users."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import stats

LEVEL = 0.05

Values = NDArray[np.float64]


def margin(values: Values) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t. One value has none."""
    return float(stats.t.isf(LEVEL / 2, len(values) - 1) * stats.sem(values)) if len(values) > 1 else None


def paired_p(values: Values, reference: Values) -> float:
    """Two-sided. Where nothing differs, or there is one pair, there is no evidence."""
    if len(values) < 2 or np.allclose(values, reference, rtol=0, atol=1e-12):
        return 1.0
    return float(stats.ttest_rel(values, reference).pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding in the family is at most the level they are read at."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return [float(p) for p in adjusted.clip(max=1)]

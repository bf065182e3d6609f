"""Intervals for means over questions. Questions on one context share a cache, so whole contexts are resampled."""

import numpy as np
from numpy.typing import ArrayLike

# With fewer, resampling understates the spread badly.
FEWEST_CONTEXTS = 10
LEVEL = 0.95

_RESAMPLES, _AT_ONCE = 4000, 100


def interval(totals: ArrayLike, counts: ArrayLike) -> tuple[float, float] | None:
    """The percentile interval of `sum(totals) / sum(counts)`, both `[contexts]`. None with too few contexts.

    For a difference between two runs, give each context's difference: that pairs them.
    """
    tops, bottoms, rng = np.asarray(totals, np.float64), np.asarray(counts, np.float64), np.random.default_rng(0)
    if len(tops) < FEWEST_CONTEXTS:
        return None
    draws = (rng.integers(len(tops), size=(_AT_ONCE, len(tops))) for _ in range(_RESAMPLES // _AT_ONCE))
    means = np.concatenate([tops[drawn].sum(1) / np.maximum(bottoms[drawn].sum(1), 1) for drawn in draws])
    low, high = np.quantile(means, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)

"""How much more a token's errors matter for being near either end of the cache."""

import numpy as np
from numpy.typing import NDArray

# What follows a cache reads its last tokens most: about in inverse proportion to their distance, up to this one.
RECENT = 100
# The first tokens are what attention falls back on. Few of them matter, but those matter much.
EARLY, EARLY_OFFSET = 28, 7


def recency(positions: range, end: int) -> NDArray[np.float32]:
    """`[tokens]` logarithms of importance, in a cache that stops before `end`."""
    return np.log1p(RECENT / (end - np.arange(positions.start, positions.stop))).astype(np.float32)


def nearness_to_edges(positions: range, end: int) -> NDArray[np.float32]:
    early = np.log1p(EARLY / (np.arange(positions.start, positions.stop) + EARLY_OFFSET))
    return recency(positions, end) + early.astype(np.float32)

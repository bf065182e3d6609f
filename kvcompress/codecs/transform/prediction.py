"""Tokens resemble earlier ones, as a repeated word does. So each is coded as its difference from a few of those."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs import _native
from kvcompress.codecs.kernels import active_kernel, multiplies_natively
from kvcompress.core.errors import FormatError
from kvcompress.core.streams import uploaded

MAX_LINKS, WEIGHT_UNIT, LOWEST_WEIGHT = _native.MAX_LINKS, _native.WEIGHT_UNIT, _native.LOWEST_WEIGHT
# A link reaches no further than its span of this many tokens, which bounds the search.
SPAN = 256

_LINK_BITS = 12
# In steps: components narrower than this round to zero, and the variance that a residue keeps in any case.
_LIVE_SPREAD, _NOISE = 0.2, 0.3


class Links(NamedTuple):
    """Both are `[tokens, MAX_LINKS]`. Weights are in eighths. A token's unused links come last, with the weight 0."""

    sources: NDArray[np.int64]
    weights: NDArray[np.int64]

    @classmethod
    def checked(cls, counts: NDArray[np.uint8], distances: NDArray[np.uint8], weights: NDArray[np.int64]) -> Self:
        """From each token's number of links, and then every link's distance back and its weight."""
        used, tokens = np.arange(MAX_LINKS) < counts[:, None], np.arange(len(counts))[:, None]
        links = cls(*np.zeros((2, *used.shape), np.int64))
        links.sources[used], links.weights[used] = np.broadcast_to(tokens, used.shape)[used] - distances, weights
        is_near = (links.sources >= tokens - tokens % SPAN) & (links.sources < tokens)
        if (used & ~is_near).any() or (np.abs(links.weights).sum(1) > WEIGHT_UNIT).any():
            raise FormatError("one of its tokens has an impossible prediction")
        return links

    def stored(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """The arguments of `checked`."""
        used = self.weights != 0
        return used.sum(1), (np.arange(len(used))[:, None] - self.sources)[used], self.weights[used]

    def undo(self, differences: torch.Tensor) -> torch.Tensor:
        """Adds each token's prediction to `[tokens, any width]`. It is linear, so it may follow the transform."""
        sources, weights = (uploaded(part, differences.device) for part in self)
        restored = []
        for first in range(0, len(differences), SPAN):
            ours, count = slice(first, first + SPAN), min(len(differences) - first, SPAN)
            system = differences.new_zeros(count, count)
            system.scatter_add_(1, (sources[ours] - first).clamp_min(0), weights[ours].float() / -WEIGHT_UNIT)
            restored.append(torch.linalg.solve_triangular(system, differences[ours], upper=False, unitriangular=True))
        return restored[0] if len(restored) == 1 else torch.cat([differences[:0], *restored])


def find_links(coefficients: NDArray[np.float32], spreads: NDArray[np.float32], step: float = 1) -> Links:
    """For `[tokens, components]`, and their `[components]` deviations in steps, largest first."""
    live = max(int((spreads > _LIVE_SPREAD).sum()), 1)
    # Bits go with the logarithm of each component's variance, so each counts by its share of its own.
    evening = 1 / np.sqrt(spreads[:live] ** 2 + _NOISE)
    dimensions = float(np.square(spreads[:live] * evening).sum())
    worthwhile = 1 - 2 ** (-2 * _LINK_BITS / max(dimensions, 1))
    sources, weights = np.zeros((2, len(coefficients), MAX_LINKS), np.int64)
    for first in range(0, len(coefficients), SPAN):
        ours = slice(first, first + SPAN)
        values = coefficients[ours, :live] / step
        wanted, offered = both = np.stack([values, np.rint(values)]) * evening
        matches, gram = _products(both, offered)
        energies = np.einsum("tc,tc->t", wanted, wanted)
        _native.find_links(active_kernel(), matches, gram, energies, worthwhile, sources[ours], weights[ours])
        sources[ours] += first
    return Links(sources, weights)


def _products(rows: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of each of `[..., width]` with each of `[count, width]`."""
    if not multiplies_natively(torch.device("cpu")):
        with torch.autocast("cpu", enabled=False):
            return (torch.from_numpy(rows) @ torch.from_numpy(others).T).numpy()
    products, kernel = np.empty((*rows.shape[:-1], len(others)), np.float32), active_kernel()
    flat = rows.reshape(-1, rows.shape[-1])
    _native.DenseWeights(kernel, others).multiply(kernel, flat, products.reshape(len(flat), -1))
    return products

"""Tokens resemble earlier ones, as a repeated word does. So each is coded as its difference from a few of those."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.core.errors import FormatError

MAX_LINKS = 3
# A link reaches no further than its span of this many tokens, which bounds the search.
SPAN = 256
# Weights are in eighths. Their magnitudes add up to at most 1, so that decoders' rounding errors cannot grow.
WEIGHT_UNIT, LOWEST_WEIGHT = 8, -7

_LINK_BITS = 12
# In steps: components narrower than this round to zero, and the variance that a residue keeps in any case.
_LIVE_SPREAD, _NOISE = 0.2, 0.3


class Links(NamedTuple):
    """Both are `[tokens, MAX_LINKS]`. A token's unused links come last, and have the weight 0."""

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
        sources, weights = (torch.from_numpy(part).to(differences.device) for part in self)
        restored = []
        for first in range(0, len(differences), SPAN):
            ours, count = slice(first, first + SPAN), min(len(differences) - first, SPAN)
            system = differences.new_zeros(count, count)
            system.scatter_add_(1, (sources[ours] - first).clamp_min(0), weights[ours].float() / -WEIGHT_UNIT)
            restored.append(torch.linalg.solve_triangular(system, differences[ours], upper=False, unitriangular=True))
        return restored[0] if len(restored) == 1 else torch.cat([differences[:0], *restored])


def find_links(coefficients: torch.Tensor, spreads: torch.Tensor) -> Links:
    """For `[tokens, components]` and their `[components]` deviations, largest first, both in steps."""
    live = max(int((spreads > _LIVE_SPREAD).sum()), 1)
    # Bits go with the logarithm of each component's variance, so each counts by its share of its own.
    evening = (spreads[:live].square() + _NOISE).rsqrt()
    dimensions = float((spreads[:live] * evening).square().sum())
    sources, weights = np.zeros((2, len(coefficients), MAX_LINKS), np.int64)
    for first in range(0, len(coefficients), SPAN):
        ours = slice(first, first + SPAN)
        wanted, offered = coefficients[ours, :live] * evening, coefficients[ours, :live].round() * evening
        with torch.autocast(wanted.device.type, enabled=False):
            matches, gram = (part.cpu().numpy() for part in (wanted @ offered.T, offered @ offered.T))
        found, shares = _pursue(matches, gram, wanted.square().sum(1).cpu().numpy(), dimensions)
        sources[ours], weights[ours] = first + found, _in_eighths(shares)
    order = np.argsort(weights == 0, 1, kind="stable")
    return Links(np.take_along_axis(sources, order, 1), np.take_along_axis(weights, order, 1))


def _pursue(
    matches: NDArray[np.float32], gram: NDArray[np.float32], energies: NDArray[np.float32], dimensions: float
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Orthogonal least squares for all tokens at once: each takes, in turn, the source that explains most of the rest.

    `matches[t, s]` is token t's product with source s, and `gram` has the sources' products with each other.
    """
    tokens, floor = np.arange(len(gram)), 1e-3 * gram.diagonal() + 1e-6
    rest, lengths = matches, np.where(tokens < tokens[:, None], gram.diagonal(), 0)
    taken: list[NDArray[np.float32]] = []
    sources, used = np.zeros((len(gram), MAX_LINKS), np.int64), np.zeros((len(gram), MAX_LINKS), bool)
    worthwhile, alive = 1 - 2 ** (-2 * _LINK_BITS / max(dimensions, 1)), np.ones(len(gram), bool)
    for link in range(MAX_LINKS):
        gains = rest * rest / np.where(lengths > floor, lengths, np.inf)
        sources[:, link] = best = gains.argmax(1)
        used[:, link] = alive = alive & (gains[tokens, best] > worthwhile * np.maximum(energies, 1e-6))
        scale = (alive / np.sqrt(np.maximum(lengths[tokens, best], 1e-6)))[:, None].astype(np.float32)
        direction = (gram[best] - sum(earlier * earlier[tokens, best, None] for earlier in taken)) * scale
        rest, lengths = rest - direction * (rest[tokens, best, None] * scale), lengths - direction * direction
        energies = energies - gains[tokens, best] * alive
        taken.append(direction)
    chosen = gram[sources[:, :, None], sources[:, None, :]].astype(np.float64) * (used[:, :, None] & used[:, None, :])
    system = chosen + np.eye(MAX_LINKS) * (1e-6 * chosen + ~used[:, None, :])
    shares = np.linalg.solve(system, (np.take_along_axis(matches, sources, 1) * used)[..., None])
    return sources, np.asarray(shares[..., 0], np.float64)


def _in_eighths(shares: NDArray[np.float64]) -> NDArray[np.int64]:
    # Rounding the running total keeps the sum within its bound.
    totals = np.abs(shares).cumsum(1)
    sizes = np.diff(np.rint(WEIGHT_UNIT * totals / np.maximum(totals[:, -1:], 1)), axis=1, prepend=0)
    return np.asarray(np.maximum(sizes * np.sign(shares), LOWEST_WEIGHT), np.int64)

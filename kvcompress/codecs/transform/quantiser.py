"""Rounds a block's coefficients to integers, and sorts its tokens into stripes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcompress.codecs.entropy import Runs
from kvcompress.codecs.transform.analysis import Analysed, Floats
from kvcompress.codecs.transform.plan import Plan
from kvcompress.codecs.transform.prediction import find_links
from kvcompress.codecs.transform.side import (
    STEP_OFFSETS,
    STRIPE_TOKENS,
    TOKEN,
    Side,
    band_starts,
    stripe_sizes,
    token_steps,
)
from kvcompress.codecs.transform.sink import pack_sink
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, deviations_in_steps, size_of, sizes_of
from kvcompress.kernels import _native
from kvcompress.kernels.cpu import active_kernel

# Mean magnitude over standard deviation, for the logistic distribution.
MEAN_MAGNITUDE = 0.76
# A component with this variance, in squared steps, counts half in a token's size. Narrower ones are mostly zeros.
_HALF_LIVE = 0.15

# In steps. The transform's 16-bit numbers err in proportion to a token's size, and beyond this by many steps.
_LARGEST_COEFFICIENT = 2**16
_LARGEST_INTEGER = 2**15
# A token gets no finer step than keeps its first coefficients within so many, or else its whole frame would be exact.
PEAK_COMPONENTS, LARGEST_PEAK = 16, 2**13


class Quantised(NamedTuple):
    side: Side
    values: NDArray[np.int32]  # for each stripe in turn [kept, its tokens], flat

    def runs(self, spreads: NDArray[np.int16]) -> Runs:
        """The values' tables, for counting and comparing coders."""
        lengths = np.repeat(stripe_sizes(len(self.side.tokens)), self.side.kept)
        return Runs.of(self.side.tables(spreads).ravel(), lengths)

    def first_tokens(self, count: int) -> "Quantised":
        """Their integers, in stripes of their own."""
        side, tokens = self.side, self.side.tokens[:count].copy()
        stripes = np.split(self.values, side.kept * np.cumsum(stripe_sizes(len(side.tokens)))[:-1])
        symbols = np.concatenate([values.reshape(side.kept, -1).T for values in stripes])[tokens["place"]]
        shifts = side.stripe_shifts[tokens["place"] // STRIPE_TOKENS]
        stripe_of, tokens["place"], values = _striped(symbols, shifts.astype(np.float32))
        shifts = np.rint(np.bincount(stripe_of, shifts) / stripe_sizes(count)).astype(np.int8)
        return Quantised(side._replace(stripe_shifts=shifts, tokens=tokens), values)


def size_weights(deviations: Floats) -> Floats:
    """What each component's magnitude counts for in a token's size, from its standard deviation in steps."""
    return deviations / (deviations**2 + np.float32(_HALF_LIVE))


@np.errstate(all="ignore")
def quantise(analysed: Analysed, plan: Plan, spreads: NDArray[np.int16], widths: list[int]) -> Quantised | None:
    """None if the values are too large for this step. `widths` are those of a row's vectors."""
    size, kernel = size_of(plan.step), active_kernel()
    sink = pack_sink(analysed.sinks, widths)
    coefficients = np.ascontiguousarray(analysed.coefficients[:, : plan.kept])
    if sink is None or not _is_within(coefficients, _LARGEST_COEFFICIENT * size):
        return None
    deviations = deviations_in_steps(spreads[: plan.kept], plan.step)
    links = find_links(coefficients, deviations, size)
    symbols = np.empty(coefficients.shape, np.int32)
    token_sizes = np.empty(len(symbols), np.float32)
    component_sizes = np.empty(plan.kept, np.float32)
    peaks = np.abs(coefficients[:, :PEAK_COMPONENTS]).max(1, keepdims=True)
    too_fine = (peaks > LARGEST_PEAK * sizes_of(plan.step + STEP_OFFSETS[STEP_OFFSETS < 0])).sum(1)
    classes = np.maximum(analysed.step_classes, too_fine).astype(np.uint8)
    steps, weights = token_steps(plan.step, classes), size_weights(deviations)
    _native.round_predicted(kernel, coefficients, steps, *links, weights, symbols, token_sizes, component_sizes)
    if not _is_within(symbols, _LARGEST_INTEGER):
        return None

    tokens = np.empty(len(symbols), TOKEN)
    stripes, tokens["place"], values = _striped(symbols, token_sizes)
    tokens["step_class"] = classes
    tokens["sources"], tokens["weights"] = links
    shifts = _shifts(token_sizes, stripes, component_sizes / deviations)
    return Quantised(Side(plan.step, plan.kept, plan.per_stream, sink, *shifts, tokens), values)


def _striped(
    symbols: NDArray[np.int32], sizes: Floats
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int32]]:
    """From `[tokens, kept]`: each token's stripe and place, and the values."""
    # A stripe's tokens are alike in size, and take their lanes in order of position.
    stripes = np.argsort(np.argsort(sizes, kind="stable")) // STRIPE_TOKENS
    order, kept = np.argsort(stripes, kind="stable"), symbols.shape[1]
    values, kernel = np.empty(symbols.size, np.int32), active_kernel()
    for first in range(0, len(order), STRIPE_TOKENS):
        ours = symbols[order[first : first + STRIPE_TOKENS]]
        target = values[first * kept :][: ours.size].reshape(kept, len(ours))
        _native.copy_values(kernel, ours[None], target.T[None])
    return stripes, np.argsort(order), values


def _is_within(values: Floats | NDArray[np.int32], bound: float) -> bool:
    return -bound < float(values.min(initial=0)) and float(values.max(initial=0)) < bound


def _shifts(
    token_sizes: Floats, stripes: NDArray[np.int64], component_sizes: Floats
) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
    """Each stripe's and each band's, from sums of the magnitudes that were rounded, relative to those expected."""
    starts, counts = band_starts(len(component_sizes)), stripe_sizes(len(stripes))
    stripe_shifts = _as_shifts(np.bincount(stripes, token_sizes) / counts * len(stripes) / token_sizes.sum())
    by_band = np.add.reduceat(component_sizes, starts) / np.diff(starts, append=len(component_sizes))
    return stripe_shifts, _as_shifts(by_band / (sizes_of(stripe_shifts) * counts).sum() / MEAN_MAGNITUDE)


def _as_shifts(ratios: NDArray[np.float64]) -> NDArray[np.int8]:
    return np.asarray(np.rint(np.nan_to_num(INDICES_PER_OCTAVE * np.log2(ratios))).clip(-127, 127), np.int8)

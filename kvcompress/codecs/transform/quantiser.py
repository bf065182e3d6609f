"""Rounds a block's coefficients to integers, and chooses the tables that code them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcompress.codecs import _native
from kvcompress.codecs.entropy import Runs
from kvcompress.codecs.kernels import active_kernel
from kvcompress.codecs.transform.analysis import Analysed, Floats
from kvcompress.codecs.transform.prediction import find_links
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.rows import sink_count
from kvcompress.codecs.transform.side import TOKEN_SHIFTS, Side, band_starts, by_class, nearest_class, token_steps
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, size_of, sizes_of, tables_for
from kvcompress.core.layout import Layout

# Mean magnitude over standard deviation, for the logistic distribution.
_MEAN_MAGNITUDE = 0.76
# A component with this variance, in squared steps, counts half in a token's shift. Narrower ones are mostly zeros.
_HALF_LIVE = 0.15

_SINK_SPREAD = 5 * INDICES_PER_OCTAVE  # a vector's largest value is about four deviations

# In steps. The transform's 16-bit numbers err in proportion to a token's size, and beyond this by many steps.
_LARGEST_COEFFICIENT = 2**16


class Quantised(NamedTuple):
    step: int  # a log-scale index
    side: Side
    values: NDArray[np.int32]  # [sinks, width], then for each shift class [components, its tokens], flat

    @property
    def others(self) -> NDArray[np.int32]:
        """The values that are not the sinks'."""
        sinks = len(self.side.sink_steps)
        return self.values[sinks * len(self.values) // (sinks + len(self.side.step_classes)) :]


@np.errstate(all="ignore")
def quantise(analysed: Analysed, step: int) -> Quantised | None:
    """None if the values are too large for this step."""
    sinks, sink_steps, coefficients, spreads, step_classes = analysed
    size, kernel = size_of(step), active_kernel()
    if not (_is_within(coefficients, _LARGEST_COEFFICIENT * size) and _is_within(sinks, _LARGEST_COEFFICIENT)):
        return None
    (tokens, width), spreads = coefficients.shape, spreads / size
    links, symbols = find_links(coefficients, spreads, size), np.empty((tokens, width), np.int32)
    sizes = np.empty(tokens, np.float32), np.empty(width, np.float32)
    steps, size_weights = token_steps(step, step_classes), spreads / (spreads**2 + _HALF_LIVE)
    _native.round_predicted(kernel, coefficients, steps, *links, size_weights, symbols, *sizes)

    shift_classes, band_shifts = _shifts(*sizes, spreads)
    values, (counts, order) = np.empty(sinks.size + symbols.size, np.int32), by_class(shift_classes)
    values[: sinks.size], at = sinks.ravel(), sinks.size
    for ours in np.split(order, np.cumsum(counts)[:-1]):
        target = values[at : (at := at + width * len(ours))].reshape(width, len(ours))
        _native.copy_values(kernel, symbols[None, ours], target.T[None])
    return Quantised(step, Side(band_shifts, sink_steps, step_classes, shift_classes, links), values)


def _is_within(values: Floats, bound: float) -> bool:
    return -bound < float(values.min(initial=0)) and float(values.max(initial=0)) < bound


def _shifts(
    token_sizes: Floats, component_sizes: Floats, spreads: Floats
) -> tuple[NDArray[np.uint8], NDArray[np.int8]]:
    """Each token's shift class and each band's shift, from sums of the magnitudes that were rounded."""
    starts = band_starts(len(spreads))
    if not len(token_sizes):
        return np.zeros(0, np.uint8), np.zeros(len(starts), np.int8)
    classes = nearest_class(TOKEN_SHIFTS, INDICES_PER_OCTAVE * np.log2(token_sizes / token_sizes.mean()))
    relative = component_sizes / spreads / sizes_of(TOKEN_SHIFTS[classes]).sum()
    by_band = np.add.reduceat(relative, starts) / np.diff(starts, append=len(spreads))
    shifts = np.nan_to_num(INDICES_PER_OCTAVE * np.log2(by_band / _MEAN_MAGNITUDE))
    return classes, np.rint(shifts).clip(-127, 127).astype(np.int8)


def runs_of(step: int, side: Side, layout: Layout, profile: Profile, group: int) -> Runs:
    """The tables for `Quantised.values`. Only integers choose them, so that every machine chooses alike."""
    spreads = profile.spreads(group).astype(np.int64)
    relative = spreads + np.repeat(side.band_shifts, np.diff(band_starts(len(spreads)), append=len(spreads))) - step
    used, counts = np.unique(side.shift_classes, return_counts=True)
    lengths = np.append(sink_count(layout) * len(spreads), np.repeat(counts, len(spreads)))
    return Runs.of(tables_for(np.append(_SINK_SPREAD, relative + TOKEN_SHIFTS[used, None])), lengths)

"""From a block of cache to its coefficients: the part of encoding that does not depend on the step."""

from math import log
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs.kernels import active_kernel, multiplies_natively
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.rows import host_rows_of, rows_of, sink_count, vector_widths
from kvcompress.codecs.transform.side import STEP_OFFSETS, nearest_class
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, sizes_of
from kvcompress.core.cache import KVCache
from kvcompress.core.streams import downloaded

Floats = NDArray[np.float32]

_SINK_LEVELS = 127
# Keeps sinks' steps inside float32, also for a vector of zeros.
_SINK_STEP_LIMIT = 120 * INDICES_PER_OCTAVE


class Analysed(NamedTuple):
    sinks: Floats  # [sinks, width] integers
    sink_steps: NDArray[np.int16]  # [sinks, vectors] log-scale indices
    coefficients: Floats  # [other tokens, components]
    spreads: Floats  # [components]
    step_classes: NDArray[np.uint8]  # [other tokens]


@np.errstate(all="ignore")  # what overflows is found later, and the block is then kept exactly
def analyse(block: KVCache, profile: Profile, group: int) -> Analysed:
    transform = _natively if multiplies_natively(block.device) else _in_torch
    sinks, coefficients = transform(block, profile, group)
    # Each token adds least KL for its bits when its squared step goes inversely with its importance.
    importance = np.einsum("tc,c->t", coefficients, profile.importance(group))
    classes = nearest_class(STEP_OFFSETS, importance * (-INDICES_PER_OCTAVE / log(2) / 2))

    widths = vector_widths(block.layout)
    peaks = np.maximum.reduceat(np.abs(sinks), np.cumsum([0, *widths[:-1]]), 1)
    steps = np.ceil(INDICES_PER_OCTAVE * np.log2(peaks / _SINK_LEVELS)).clip(-_SINK_STEP_LIMIT, _SINK_STEP_LIMIT)
    integers = np.rint(sinks / sizes_of(steps).repeat(widths, 1))
    return Analysed(integers, steps.astype(np.int16), coefficients, sizes_of(profile.spreads(group)), classes)


def _natively(block: KVCache, profile: Profile, group: int) -> tuple[Floats, Floats]:
    """The sinks' rows, and the other tokens' coefficients."""
    mean, evening, weights = profile.matrices.native_analysis(group)
    sinks, rows = np.split(host_rows_of(block, profile.ropes), [sink_count(block.layout)])
    rows -= mean
    rows *= evening
    weights.multiply(active_kernel(), rows, coefficients := np.empty_like(rows))
    return sinks, coefficients


def _in_torch(block: KVCache, profile: Profile, group: int) -> tuple[Floats, Floats]:
    """The same on the block's device. Rounding goes token by token, so it is for the host, which gets 16 bits each."""
    sinks, rows = rows_of(block, profile.ropes).tensor_split([sink_count(block.layout)])
    mean, weights = profile.matrices.analysis(group, rows.device)
    with torch.autocast(rows.device.type, enabled=False):
        coefficients = (rows - mean) @ weights.T
    units = coefficients.abs().amax(1, keepdim=True).clamp_min(1e-30) / torch.iinfo(torch.int16).max
    integers = coefficients.div_(units).round_().nan_to_num_(0).short()
    return downloaded(sinks), downloaded(integers) * downloaded(units)

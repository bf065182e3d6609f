"""From a block of cache to its coefficients: the part of encoding that does not depend on the step."""

import threading
from math import log
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from kvcompress.codecs.transform.edges import nearness_to_edges
from kvcompress.codecs.transform.matrices import PROBES
from kvcompress.codecs.transform.plan import plan_for
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.rows import host_rows_of, sink_count
from kvcompress.codecs.transform.side import STEP_OFFSETS, nearest_class
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE
from kvcompress.core.cache import KVCache
from kvcompress.core.layout import Layout
from kvcompress.kernels.cpu import active_kernel

Floats = NDArray[np.float32]

# Each token adds least KL for its bits when its squared step goes inversely with its importance.
OFFSET_PER_IMPORTANCE = -INDICES_PER_OCTAVE / log(2) / 2

# Of coefficients, while steps are tried. They take about as much as the 16-bit cache.
_MOST_REMEMBERED = 2**30


class Analysed(NamedTuple):
    sinks: Floats  # [sinks, width]
    coefficients: Floats  # [other tokens, kept]
    dropped: Floats  # [other tokens]: an estimate of the other coefficients' mean square
    step_classes: NDArray[np.uint8]  # [other tokens]

    def narrowed(self, kept: int) -> "Analysed":
        """With fewer of the coefficients."""
        width, ours = self.sinks.shape[1], self.coefficients.shape[1]
        if kept == ours:
            return self
        squares = np.square(self.coefficients[:, kept:]).sum(1) + self.dropped * (width - ours)
        return self._replace(coefficients=self.coefficients[:, :kept], dropped=squares / (width - kept))


class Analyses:
    """`analyse` for a search among steps near `step`: it remembers each block by its values. Safe between threads."""

    def __init__(self, step: int) -> None:
        self._finest = step - INDICES_PER_OCTAVE // 2
        self._known: dict[tuple[int, int, int, bytes], Analysed] = {}
        self._room, self._lock = _MOST_REMEMBERED, threading.Lock()

    @np.errstate(all="ignore")
    def __call__(self, block: KVCache, profile: Profile, group: int, kept: int, end: int) -> Analysed:
        rows = host_rows_of(block, profile.ropes)
        key = group, block.layout.start, end, xxhash.xxh3_128_digest(rows.data)
        found = self._known.get(key)
        if found is None or found.coefficients.shape[1] < kept:
            most = max(kept, plan_for(profile, group, self._finest).kept)
            found = _analyse(rows, block.layout, profile, group, most, end)
            with self._lock:
                self._room -= found.coefficients.nbytes
                if self._room >= 0:
                    self._known[key] = found._replace(sinks=found.sinks.copy())  # a view would hold all the rows
        return found.narrowed(kept)


@np.errstate(all="ignore")
def analyse(block: KVCache, profile: Profile, group: int, kept: int, end: int) -> Analysed:
    """`end` is that of the cache that the block is from."""
    return _analyse(host_rows_of(block, profile.ropes), block.layout, profile, group, kept, end)


@np.errstate(all="ignore")  # what overflows is found later, and the block is then kept exactly
def _analyse(rows: Floats, layout: Layout, profile: Profile, group: int, kept: int, end: int) -> Analysed:
    """`rows` is `[tokens, width]`, and is overwritten."""
    mean, whitening, weights, importance = profile.matrices.host_analysis(group, kept)
    sinks, rows = np.split(rows, [sink_count(layout)])
    rows -= mean
    rows *= whitening
    if isinstance(weights, torch.Tensor):
        with torch.autocast("cpu", enabled=False):
            products = (torch.from_numpy(rows) @ weights.T).numpy()
    else:
        products = np.empty((len(rows), PROBES + kept), np.float32)
        weights.multiply(active_kernel(), rows, products)
    by_position = profile.edge_slope(group) * nearness_to_edges(range(layout.end - len(rows), layout.end), end)
    classes = nearest_class(STEP_OFFSETS, (products[:, 0] * importance + by_position) * OFFSET_PER_IMPORTANCE)
    dropped = np.square(products[:, 1:PROBES]).mean(1)
    return Analysed(sinks, np.ascontiguousarray(products[:, PROBES:]), dropped, classes)

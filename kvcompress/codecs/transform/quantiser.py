"""Between a block of cache and the integers that stand for it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs.entropy import Runs
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.rows import cache_of, columns_of, rows_of, sink_count, vector_widths
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, size_of, tables_for
from kvcompress.core.cache import KVCache
from kvcompress.core.layout import Layout

# Each band of components gets its own shift of the profile's spreads, so unusual text finds fitting tables.
BAND = 128
# Mean magnitude over standard deviation, for the logistic distribution.
_MEAN_MAGNITUDE = 0.76

_SINK_LEVELS = 127
_SINK_SPREAD = 5 * INDICES_PER_OCTAVE  # a vector's largest value is about four deviations
# Keeps sinks' steps inside float32, also for a vector of zeros.
_SINK_STEP_LIMIT = 120 * INDICES_PER_OCTAVE

# Beyond this, float32 no longer holds every integer.
_LARGEST_SYMBOL = 2**24


class Quantised(NamedTuple):
    step: int  # a log-scale index
    shifts: NDArray[np.int8]  # [bands]
    sink_steps: NDArray[np.int16]  # [sinks, vectors] log-scale indices
    values: NDArray[np.int32]  # [sinks, width], then [components, other tokens], flat


class Analysed(NamedTuple):
    """A block's part of the encoding that does not depend on the step."""

    sinks: torch.Tensor  # [sinks, width] integers
    sink_steps: torch.Tensor
    coefficients: torch.Tensor  # [components, other tokens]
    shifts: torch.Tensor

    def quantise(self, step: int) -> Quantised | None:
        """None if the values are too large for this step."""
        symbols = (self.coefficients / size_of(step)).round_()
        values = torch.cat([self.sinks.flatten(), symbols.flatten()])
        if not all(abs(float(extreme)) < _LARGEST_SYMBOL for extreme in values.aminmax()):
            return None
        return Quantised(
            step,
            self.shifts.to("cpu", torch.int8).numpy(),
            self.sink_steps.to("cpu", torch.int16).numpy(),
            values.int().cpu().numpy(),
        )


def band_count(profile: Profile, group: int) -> int:
    return -(-len(profile.spreads(group)) // BAND)


def analyse(block: KVCache, profile: Profile, group: int) -> Analysed:
    rows, sinks = rows_of(block, profile.ropes), sink_count(block.layout)
    with torch.autocast(rows.device.type, enabled=False):
        mean, weights = profile.analysis(group, rows.device)
        coefficients = weights @ (rows[sinks:] - mean).T

    relative = coefficients.abs().mean(1) / _sizes(profile.spreads(group).to(rows.device))
    by_band = torch.stack([band.mean() for band in relative.split(BAND)])
    shifts = (INDICES_PER_OCTAVE * (by_band / _MEAN_MAGNITUDE).log2()).nan_to_num(0).round().clamp(-127, 127)

    widths = vector_widths(block.layout)
    if not sinks:
        return Analysed(rows[:0], rows.new_empty(0, len(widths)), coefficients, shifts)
    peaks = torch.stack([vector.amax(1) for vector in rows[:sinks].abs().split(widths, 1)], 1)
    steps = (INDICES_PER_OCTAVE * (peaks / _SINK_LEVELS).log2()).ceil().clamp(-_SINK_STEP_LIMIT, _SINK_STEP_LIMIT)
    return Analysed((rows[:sinks] / _per_channel(steps, widths)).round_(), steps, coefficients, shifts)


def runs_of(step: int, shifts: NDArray[np.int8], layout: Layout, profile: Profile, group: int) -> Runs:
    """The tables for `Quantised.values`. Only integers choose them, so that every machine chooses alike."""
    spreads = profile.spreads(group).numpy().astype(np.int64)
    relative = spreads + np.repeat(shifts, BAND)[: len(spreads)] - step
    sinks = sink_count(layout)
    lengths = np.append(sinks * len(spreads), np.full(len(spreads), layout.tokens - sinks))
    return Runs.of(tables_for(np.append(_SINK_SPREAD, relative)), lengths)


def reconstruct(
    quantised: Quantised, layout: Layout, part: Layout, profile: Profile, group: int, device: torch.device
) -> KVCache:
    """The layers and heads of `part`, computing only their columns of the rows."""
    values, sinks, width = (
        torch.from_numpy(quantised.values).to(device),
        sink_count(layout),
        len(profile.spreads(group)),
    )
    columns = columns_of(part, layout)
    with torch.autocast(device.type, enabled=False):
        mean, weights = profile.synthesis(group, device, columns)
        rows = mean.new_empty(layout.tokens, len(mean))
        symbols = values[sinks * width :].view(width, layout.tokens - sinks).float()
        torch.addmm(mean, symbols.T, weights, alpha=size_of(quantised.step), out=rows[sinks:])
    if sinks:
        steps = _per_channel(torch.tensor(quantised.sink_steps, device=device), vector_widths(layout))
        whole = values[: sinks * width].view(sinks, width) * steps
        rows[:sinks] = torch.cat([whole[:, found.start : found.stop] for found in columns], 1)
    return cache_of(rows, part, profile.ropes)


def _sizes(indices: torch.Tensor) -> torch.Tensor:
    return (indices.float() / INDICES_PER_OCTAVE).exp2()


def _per_channel(steps: torch.Tensor, widths: list[int]) -> torch.Tensor:
    """`[sinks, vectors]` indices as `[sinks, width]` sizes."""
    return _sizes(steps).repeat_interleave(torch.tensor(widths, device=steps.device), 1)

"""Between a block of cache and the integers that stand for it."""

from math import log
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs import _native
from kvcompress.codecs.entropy import Runs
from kvcompress.codecs.transform.prediction import WEIGHT_UNIT, find_links
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.rows import cache_of, columns_of, rows_of, sink_count, vector_widths
from kvcompress.codecs.transform.side import STEP_OFFSETS, TOKEN_SHIFTS, Side, band_starts
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, size_of, tables_for
from kvcompress.core.cache import KVCache
from kvcompress.core.layout import Layout

# Mean magnitude over standard deviation, for the logistic distribution.
_MEAN_MAGNITUDE = 0.76
# A component with this variance, in squared steps, counts half in a token's shift. Narrower ones are mostly zeros.
_HALF_LIVE = 0.15

_SINK_LEVELS = 127
_SINK_SPREAD = 5 * INDICES_PER_OCTAVE  # a vector's largest value is about four deviations
# Keeps sinks' steps inside float32, also for a vector of zeros.
_SINK_STEP_LIMIT = 120 * INDICES_PER_OCTAVE

# In steps. With a prediction taken off, and at a token's finest step, the native rounding still holds.
_LARGEST_COEFFICIENT = 2**19

_STEP_FACTORS = (2 ** (STEP_OFFSETS / INDICES_PER_OCTAVE)).astype(np.float32)


class Quantised(NamedTuple):
    step: int  # a log-scale index
    side: Side
    values: NDArray[np.int32]  # [sinks, width], then for each shift class [components, its tokens], flat


class Analysed(NamedTuple):
    """A block's part of the encoding that does not depend on the step."""

    sinks: torch.Tensor  # [sinks, width] integers
    sink_steps: torch.Tensor
    coefficients: torch.Tensor  # [other tokens, components]
    spreads: torch.Tensor  # [components]
    step_classes: NDArray[np.uint8]

    def quantise(self, step: int) -> Quantised | None:
        """None if the values are too large for this step."""
        values, spreads = self.coefficients / size_of(step), self.spreads / size_of(step)
        extremes = (extreme for part in (values, self.sinks) if part.numel() for extreme in part.aminmax())
        if not all(abs(float(extreme)) < _LARGEST_COEFFICIENT for extreme in extremes):
            return None
        links, residues = find_links(values, spreads), values.cpu()
        symbols, weights = (
            torch.empty_like(residues, dtype=torch.int32),
            (links.weights / WEIGHT_UNIT).astype(np.float32),
        )
        _native.round_predicted(
            residues.numpy(), _STEP_FACTORS[self.step_classes], links.sources, weights, symbols.numpy()
        )

        classes, band_shifts = _shifts(residues.abs_(), spreads.cpu())
        side = Side(band_shifts, self.sink_steps.to("cpu", torch.int16).numpy(), self.step_classes, classes, links)
        parts = [self.sinks.int().cpu(), *(symbols[tokens].T for tokens in _by_class(classes))]
        return Quantised(step, side, torch.cat([part.flatten() for part in parts]).numpy())


def analyse(block: KVCache, profile: Profile, group: int) -> Analysed:
    rows, sinks, widths = rows_of(block, profile.ropes), sink_count(block.layout), vector_widths(block.layout)
    with torch.autocast(rows.device.type, enabled=False):
        mean, weights = profile.analysis(group, rows.device)
        coefficients = (rows[sinks:] - mean) @ weights.T
        spreads = _sizes(profile.spreads(group).to(rows.device))
        importance = coefficients @ profile.importance(group).to(rows.device)
    # Each token adds least KL for its bits when its squared step goes inversely with its importance.
    classes = _nearest(STEP_OFFSETS, importance * (-INDICES_PER_OCTAVE / log(2) / 2))
    if not sinks:
        return Analysed(rows[:0], rows.new_empty(0, len(widths)), coefficients, spreads, classes)
    peaks = torch.stack([vector.amax(1) for vector in rows[:sinks].abs().split(widths, 1)], 1)
    steps = (INDICES_PER_OCTAVE * (peaks / _SINK_LEVELS).log2()).ceil().clamp(-_SINK_STEP_LIMIT, _SINK_STEP_LIMIT)
    return Analysed((rows[:sinks] / _per_channel(steps, widths)).round_(), steps, coefficients, spreads, classes)


def _shifts(magnitudes: torch.Tensor, spreads: torch.Tensor) -> tuple[NDArray[np.uint8], NDArray[np.int8]]:
    """Each token's shift class and each band's shift, for the `[tokens, components]` magnitudes that were rounded."""
    starts = band_starts(len(spreads))
    if not len(magnitudes):
        return np.zeros(0, np.uint8), np.zeros(len(starts), np.int8)
    sizes = (magnitudes * (spreads / (spreads.square() + _HALF_LIVE))).sum(1)
    classes = _nearest(TOKEN_SHIFTS, INDICES_PER_OCTAVE * (sizes / sizes.mean()).log2())
    relative = magnitudes.sum(0) / spreads / _sizes(torch.from_numpy(TOKEN_SHIFTS[classes])).sum()
    by_band = torch.stack([band.mean() for band in relative.tensor_split(starts[1:].tolist())])
    shifts = (INDICES_PER_OCTAVE * (by_band / _MEAN_MAGNITUDE).log2()).nan_to_num(0).round().clamp(-127, 127)
    return classes, shifts.to(torch.int8).numpy()


def runs_of(step: int, side: Side, layout: Layout, profile: Profile, group: int) -> Runs:
    """The tables for `Quantised.values`. Only integers choose them, so that every machine chooses alike."""
    spreads = profile.spreads(group).numpy().astype(np.int64)
    relative = spreads + np.repeat(side.band_shifts, np.diff(band_starts(len(spreads)), append=len(spreads))) - step
    used, counts = np.unique(side.shift_classes, return_counts=True)
    lengths = np.append(sink_count(layout) * len(spreads), np.repeat(counts, len(spreads)))
    return Runs.of(tables_for(np.append(_SINK_SPREAD, relative + TOKEN_SHIFTS[used, None])), lengths)


def reconstruct(
    quantised: Quantised, layout: Layout, part: Layout, profile: Profile, group: int, device: torch.device
) -> KVCache:
    """The layers and heads of `part`, computing only their columns of the rows."""
    (step, side, _), values = quantised, torch.from_numpy(quantised.values).to(device)
    sinks, width, columns = sink_count(layout), len(profile.spreads(group)), columns_of(part, layout)
    symbols, at = torch.empty(width, layout.tokens - sinks, device=device), sinks * width
    for tokens in _by_class(side.shift_classes):
        symbols[:, tokens.to(device)] = values[at : (at := at + width * len(tokens))].view(width, -1).float()
    live = symbols.any(1).nonzero()[:, 0]  # most components are zero in every token
    with torch.autocast(device.type, enabled=False):
        mean, weights = profile.synthesis(group, device, columns)
        steps = torch.from_numpy(_STEP_FACTORS[side.step_classes] * size_of(step)).to(device)
        rows = mean.new_empty(layout.tokens, len(mean))
        torch.addmm(mean, side.links.undo(symbols[live].T * steps[:, None]), weights[live], out=rows[sinks:])
    if sinks:
        steps = _per_channel(torch.tensor(side.sink_steps, device=device), vector_widths(layout))
        whole = values[: sinks * width].view(sinks, width) * steps
        rows[:sinks] = torch.cat([whole[:, found.start : found.stop] for found in columns], 1)
    return cache_of(rows, part, profile.ropes)


def _by_class(classes: NDArray[np.uint8]) -> list[torch.Tensor]:
    """The tokens of each class that has any."""
    return [torch.from_numpy(np.flatnonzero(classes == number)) for number in np.unique(classes)]


def _nearest(choices: NDArray[np.int64], wanted: torch.Tensor) -> NDArray[np.uint8]:
    return np.searchsorted((choices[1:] + choices[:-1]) / 2, wanted.nan_to_num(0).cpu().numpy()).astype(np.uint8)


def _sizes(indices: torch.Tensor) -> torch.Tensor:
    return (indices.float() / INDICES_PER_OCTAVE).exp2()


def _per_channel(steps: torch.Tensor, widths: list[int]) -> torch.Tensor:
    """`[sinks, vectors]` indices as `[sinks, width]` sizes."""
    return _sizes(steps).repeat_interleave(torch.tensor(widths, device=steps.device), 1)

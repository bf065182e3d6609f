"""Reads a transformed payload of format 1: one stream for a frame, with every component and the sink in it."""

import numpy as np
from numpy.typing import NDArray

from kvcompress.codecs.entropy import Runs
from kvcompress.codecs.payload import PayloadReader
from kvcompress.codecs.transform.prediction import MAX_LINKS, SPAN, WEIGHT_UNIT, Links
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.rows import sink_count, vector_widths
from kvcompress.codecs.transform.side import band_starts, by_component
from kvcompress.codecs.transform.sink import sink_rows
from kvcompress.codecs.transform.synthesis import Decoded
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, sizes_of, tables_for
from kvcompress.core.errors import FormatError
from kvcompress.core.layout import Layout
from kvcompress.kernels import _native

_STEP_OFFSETS = np.array([-26, -19, -12, -6, 0, 6, 12, 19])
_TOKEN_SHIFTS = np.array([-36, -20, -11, -5, 0, 6, 13, 22])
_SINK_SPREAD = 5 * INDICES_PER_OCTAVE


def read_version1(reader: PayloadReader, step: int, layout: Layout, profile: Profile, group: int) -> Decoded:
    """`reader` stands after the step."""
    widths, sinks, spreads = vector_widths(layout), sink_count(layout), profile.spreads(group)
    width = len(spreads)
    band_shifts = reader.array("i1", len(band_starts(width)))
    sink_steps = reader.array("<i2", sinks * len(widths)).reshape(sinks, len(widths))
    by_token = reader.array("u1", layout.tokens - sinks)
    links = _read_links(reader, by_token >> 6)

    classes = by_token >> 3 & 7
    counts = np.bincount(classes, minlength=len(_TOKEN_SHIFTS))
    relative = spreads + by_component(band_shifts, width) - step + _TOKEN_SHIFTS[counts > 0, None]
    lengths = np.append(sinks * width, np.repeat(counts[counts > 0], width))
    values = profile.coder.decode(reader.rest(), Runs.of(tables_for(np.append(_SINK_SPREAD, relative)), lengths))

    rows = sink_rows(sink_steps, values[: sinks * width], widths)
    order, steps = np.argsort(classes, kind="stable"), sizes_of(step + _STEP_OFFSETS)[by_token & 7]
    return Decoded(rows, width, values[sinks * width :], counts, order, steps, links)


def _read_links(reader: PayloadReader, counts: NDArray[np.uint8]) -> Links:
    distances = reader.array("u1", int(counts.sum()))
    pairs = reader.array("u1", -(-len(distances) // 2))
    weights = np.stack([pairs & 15, pairs >> 4], 1).ravel()[: len(distances)].astype(np.int64) + _native.LOWEST_WEIGHT
    if not weights.all():
        raise FormatError("one of its links has no weight")
    used, tokens = np.arange(MAX_LINKS) < counts[:, None], np.arange(len(counts))[:, None]
    links = Links(*np.zeros((2, *used.shape), np.int64))
    links.sources[used] = np.broadcast_to(tokens, used.shape)[used] - distances
    links.weights[used] = weights
    is_near = (links.sources >= tokens - tokens % SPAN) & (links.sources < tokens)
    if (used & ~is_near).any() or (np.abs(links.weights).sum(1) > WEIGHT_UNIT).any():
        raise FormatError("one of its tokens has an impossible prediction")
    return links

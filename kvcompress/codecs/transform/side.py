"""What a transformed frame says before its streams: how to find their tables, and what their integers stand for."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.transform.prediction import Links
from kvcompress.codecs.transform.rows import sink_count, vector_widths
from kvcompress.codecs.transform.tables import sizes_of, tables_for
from kvcompress.core.errors import FormatError
from kvcompress.core.layout import Layout
from kvcompress.kernels import _native

FRAME_TOKENS, STRIPE_TOKENS = _native.FRAME_TOKENS, _native.STRIPE_TOKENS
MOST_STRIPES = FRAME_TOKENS // STRIPE_TOKENS

# Log-scale indices. Each token's step is the frame's, offset by one of these.
STEP_OFFSETS = np.array([-64, -44, -29, -18, -9, 0, 6, 12])

# As native/side.h lays them out. A token's place is 32 * stripe + lane; the last four of `SIDE` are offsets.
TOKEN = np.dtype([("step_class", "u1"), ("place", "u1"), ("sources", "u1", 3), ("weights", "i1", 3)])
SIDE = np.dtype(
    [(name, "i8") for name in ("step", "kept", "per_stream", "sink", "stripe_shifts", "band_shifts")]
    + [("streams", "i8", MOST_STRIPES + 1)]
)

_FIRST_BANDS, _BAND = (0, 8, 16, 32, 64), 128


def band_starts(width: int) -> NDArray[np.int64]:
    """Each band of components gets its own shift of the profile's spreads, so unusual text finds fitting tables."""
    return np.array([start for start in (*_FIRST_BANDS, *range(_BAND, width, _BAND)) if start < width])


def by_component(band_shifts: NDArray[np.int8], width: int) -> NDArray[np.int64]:
    return np.repeat(band_shifts.astype(np.int64), np.diff(band_starts(width), append=width))


def nearest_class(choices: NDArray[np.int64], wanted: ArrayLike) -> NDArray[np.uint8]:
    return np.asarray(np.searchsorted((choices[1:] + choices[:-1]) / 2, np.nan_to_num(wanted)), np.uint8)


def token_steps(step: int, step_classes: NDArray[np.uint8]) -> NDArray[np.float32]:
    return sizes_of(step + STEP_OFFSETS)[step_classes]


def stripe_sizes(tokens: int) -> NDArray[np.int64]:
    return np.minimum(np.arange(tokens, 0, -STRIPE_TOKENS), STRIPE_TOKENS)


def frame_shape(layout: Layout) -> tuple[int, int, int]:
    """A frame's tokens after the sink, its rows' width, and its sink's bytes."""
    sinks, widths = sink_count(layout), vector_widths(layout)
    return layout.tokens - sinks, sum(widths), sinks * (2 * len(widths) + sum(widths))


def read_sides(payloads: list[memoryview], shapes: ArrayLike) -> tuple[NDArray[np.void], NDArray[np.void], list[str]]:
    """For each payload and its `frame_shape`: a `SIDE`, 256 `TOKEN`s, and what is wrong with it, if anything."""
    sides = np.zeros((len(payloads), SIDE.itemsize // 8), np.int64)
    tokens = np.zeros((len(payloads), FRAME_TOKENS, TOKEN.itemsize), np.uint8)
    faults = _native.read_sides(payloads, np.ascontiguousarray(shapes, np.int64), sides, tokens)
    return sides.view(SIDE)[:, 0], tokens.view(TOKEN)[..., 0], faults


class Side(NamedTuple):
    step: int  # a log-scale index
    kept: int
    per_stream: int  # stripes
    sink: Buffer
    stripe_shifts: NDArray[np.int8]
    band_shifts: NDArray[np.int8]
    tokens: NDArray[np.void]  # a `TOKEN` for each after the sink

    @classmethod
    def read(cls, payload: memoryview, layout: Layout) -> tuple[Self, NDArray[np.int64]]:
        """Also gives the streams' bounds in the payload."""
        shape = frame_shape(layout)
        (side,), (tokens,), (fault,) = read_sides([payload], [shape])
        if fault:
            raise FormatError(fault)
        step, kept, per_stream, sink, stripes, bands, streams = side.item()
        stripe_shifts = np.frombuffer(payload[stripes:bands], np.int8)
        band_shifts = np.frombuffer(payload, np.int8, len(band_starts(kept)), bands)
        found = cls(step, kept, per_stream, payload[sink:stripes], stripe_shifts, band_shifts, tokens[: shape[0]])
        return found, streams

    def payload(self, streams: Sequence[Buffer]) -> list[Buffer]:
        shifts, words = np.concatenate([self.stripe_shifts, self.band_shifts]), [len(found) // 2 for found in streams]
        tokens = self.tokens.view(np.uint8)
        return [_native.write_side(self.step, self.kept, self.per_stream, self.sink, shifts, tokens, words), *streams]

    @property
    def links(self) -> Links:
        return Links(self.tokens["sources"].astype(np.int64), self.tokens["weights"].astype(np.int64))

    def tables(self, spreads: NDArray[np.int16]) -> NDArray[np.uint8]:
        """`[stripes, kept]`. Only integers choose them, so that every machine chooses alike."""
        relative = spreads[: self.kept] + by_component(self.band_shifts, self.kept) - self.step
        return tables_for(relative + self.stripe_shifts[:, None]).astype(np.uint8)

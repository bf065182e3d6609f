"""What a transformed frame says before its integers: how to find their tables, and what they are multiples of."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvcompress.codecs.payload import PayloadReader
from kvcompress.codecs.transform.prediction import LOWEST_WEIGHT, Links
from kvcompress.codecs.transform.rows import sink_count, vector_widths
from kvcompress.codecs.transform.tables import sizes_of
from kvcompress.core.errors import FormatError
from kvcompress.core.layout import Layout

# Log-scale indices. A token has one of each: an offset of its step, and a shift of its integers' spreads.
STEP_OFFSETS = np.array([-26, -19, -12, -6, 0, 6, 12, 19])
TOKEN_SHIFTS = np.array([-36, -20, -11, -5, 0, 6, 13, 22])

_FIRST_BANDS, _BAND = (0, 8, 16, 32, 64), 128


def band_starts(width: int) -> NDArray[np.int64]:
    """Each band of components gets its own shift of the profile's spreads, so unusual text finds fitting tables."""
    return np.array([start for start in (*_FIRST_BANDS, *range(_BAND, width, _BAND)) if start < width])


def nearest_class(choices: NDArray[np.int64], wanted: ArrayLike) -> NDArray[np.uint8]:
    return np.asarray(np.searchsorted((choices[1:] + choices[:-1]) / 2, np.nan_to_num(wanted)), np.uint8)


def token_steps(step: int, step_classes: NDArray[np.uint8]) -> NDArray[np.float32]:
    return sizes_of(step + STEP_OFFSETS)[step_classes]


def by_class(classes: NDArray[np.uint8]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The number of tokens in each shift class, and the tokens, class after class."""
    return np.bincount(classes, minlength=len(TOKEN_SHIFTS)), np.argsort(classes, kind="stable")


class Side(NamedTuple):
    band_shifts: NDArray[np.int8]  # [bands]
    sink_steps: NDArray[np.int16]  # [sinks, vectors] log-scale indices
    step_classes: NDArray[np.uint8]  # [other tokens], into STEP_OFFSETS
    shift_classes: NDArray[np.uint8]  # [other tokens], into TOKEN_SHIFTS
    links: Links

    def pack(self) -> bytes:
        counts, distances, weights = self.links.stored()
        codes = np.append(weights - LOWEST_WEIGHT, [0] * (len(weights) % 2))
        by_token = self.step_classes | self.shift_classes << 3 | counts << 6
        bytewise = np.concatenate([by_token, distances, codes[::2] + 16 * codes[1::2]]).astype(np.uint8)
        return self.band_shifts.tobytes() + self.sink_steps.astype("<i2").tobytes() + bytewise.tobytes()

    @classmethod
    def read(cls, reader: PayloadReader, layout: Layout) -> Self:
        widths, sinks = vector_widths(layout), sink_count(layout)
        band_shifts = reader.array("i1", len(band_starts(sum(widths))))
        sink_steps = reader.array("<i2", sinks * len(widths)).reshape(sinks, len(widths)).astype(np.int16)
        by_token = reader.array("u1", layout.tokens - sinks)
        distances = reader.array("u1", int((by_token >> 6).sum()))
        pairs = reader.array("u1", -(-len(distances) // 2))
        weights = np.stack([pairs & 15, pairs >> 4], 1).ravel()[: len(distances)].astype(np.int64) + LOWEST_WEIGHT
        if not weights.all():
            raise FormatError("one of its links has no weight")
        return cls(
            band_shifts, sink_steps, by_token & 7, by_token >> 3 & 7, Links.checked(by_token >> 6, distances, weights)
        )

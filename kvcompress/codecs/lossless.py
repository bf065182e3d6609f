"""`lossless`: signs and exponents are entropy-coded channel by channel, and mantissas are packed as they are."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcompress.codecs import _native
from kvcompress.codecs.base import DirectCodec
from kvcompress.codecs.entropy import MAX_SYMBOLS, Buffer, EntropyCoder, Runs, frequencies_from
from kvcompress.codecs.kernels import active_kernel
from kvcompress.codecs.payload import PayloadReader, deflate, inflate, pack_tables, read_tables, section
from kvcompress.codecs.raw import RawCodec, whole_on_host
from kvcompress.core.cache import KVCache
from kvcompress.core.dtypes import FLOAT_TYPES, dtype_name
from kvcompress.core.errors import FormatError, UsageError
from kvcompress.core.layout import Layout
from kvcompress.core.tensors import bits_of

_RAW, _CODED = 0, 1
# The counts are of a sample, so every symbol gets the least frequency at least.
_UNSEEN = 1e-9


class _Part(NamedTuple):
    """One tensor, and its place among the block's channels and symbols."""

    words: NDArray[Any]  # [heads, rows, width]
    mantissa_bits: int
    channels: slice
    symbols: slice


class LosslessCodec(DirectCodec):
    name = "lossless"

    def encode_pieces(self, block: KVCache) -> list[Buffer]:
        (parts, rows), kernel = _parts_of(block), active_kernel()
        symbols = np.empty(rows.sum(), np.uint8)
        pivots, modes = np.empty((2, len(rows)), np.uint8)
        counts = np.zeros((_native.FLOAT_CLASSES, MAX_SYMBOLS), np.uint32)
        pieces: list[Buffer] = [bytes([_CODED])]
        for words, mantissa_bits, channels, at in parts:
            outputs = symbols[at], pivots[channels], modes[channels], counts
            pieces += section(_native.split_floats(kernel, words, mantissa_bits, *outputs))

        # Only the classes in use get tables, so they are numbered anew.
        used = counts.any(1)
        tables = (np.cumsum(used) - 1)[modes >> 1]
        modes = (tables << 1 | modes & 1).astype(np.uint8)
        frequencies = frequencies_from(counts[used] + _UNSEEN)
        pieces += section(deflate(pivots.tobytes() + modes.tobytes())) + pack_tables(frequencies)
        pieces.append(EntropyCoder(frequencies, kernel=kernel).encode_symbols(symbols, Runs.of(tables, rows)))
        if sum(map(len, pieces)) > block.nbytes:  # a few tokens do not pay for the side data
            return [bytes([_RAW]), *RawCodec().encode_pieces(block)]
        return pieces

    def decode_into(self, payload: memoryview, layout: Layout, target: KVCache) -> None:
        reader = PayloadReader(payload)
        kind = reader.number("u1")
        if kind == _RAW:
            return RawCodec().decode_into(reader.rest(), layout, target)
        if kind != _CODED:
            raise FormatError(f"its payload is of the unknown kind {kind}")
        with whole_on_host(layout, target) as block:
            _decode_coded(reader, block, active_kernel())


def _decode_coded(reader: PayloadReader, block: KVCache, kernel: str) -> None:
    parts, rows = _parts_of(block)
    rests = [np.frombuffer(reader.section(), np.uint8) for _ in parts]
    side = PayloadReader(inflate(reader.section(), 2 * len(rows)))
    pivots, modes = side.array("u1", len(rows)), side.array("u1", len(rows))
    frequencies = read_tables(reader, _native.FLOAT_CLASSES)
    try:
        symbols = EntropyCoder(frequencies, kernel=kernel).decode_symbols(reader.rest(), Runs.of(modes >> 1, rows))
        for (words, mantissa_bits, channels, at), rest in zip(parts, rests, strict=True):
            _native.join_floats(kernel, symbols[at], pivots[channels], modes[channels], rest, mantissa_bits, words)
    except (UsageError, _native.DamagedStream) as error:  # the tables came from the payload too
        raise FormatError(str(error)) from None


def _parts_of(block: KVCache) -> tuple[list[_Part], NDArray[np.int64]]:
    """Also returns each channel's number of rows. Arrays share the memory of CPU tensors with contiguous heads."""
    parts, channel, symbol = [], 0, 0
    for tensor in block.parts():
        words = bits_of(tensor)
        if words.ndim != 3:  # a state
            words = words.reshape(1, -1, words.shape[-1] if words.ndim else 1)
        if not words[0].flags.c_contiguous:
            words = np.ascontiguousarray(words)
        count, mantissa_bits = words.shape[0] * words.shape[2], FLOAT_TYPES[dtype_name(tensor.dtype)].mantissa_bits
        parts.append(_Part(words, mantissa_bits, slice(channel, channel + count), slice(symbol, symbol + words.size)))
        channel, symbol = channel + count, symbol + words.size
    shapes = np.array([part.words.shape for part in parts], np.int64)
    return parts, shapes[:, 1].repeat(shapes[:, 0] * shapes[:, 2])

"""`lossless`: signs and exponents are entropy-coded channel by channel, and mantissas are packed as they are."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs import _native
from kvcompress.codecs.base import Codec
from kvcompress.codecs.entropy import MAX_SYMBOLS, EntropyCoder, Runs, active_kernel, frequencies_from
from kvcompress.codecs.payload import PayloadReader, deflate, inflate, pack_tables, read_tables, section
from kvcompress.codecs.raw import RawCodec
from kvcompress.core.cache import KVCache
from kvcompress.core.dtypes import FLOAT_TYPES, dtype_name
from kvcompress.core.errors import FormatError, UsageError
from kvcompress.core.layout import Layout
from kvcompress.core.tensors import bits_of

_RAW, _CODED = 0, 1


class _Part(NamedTuple):
    """One tensor, and its place among the block's channels and symbols."""

    words: NDArray[Any]  # [heads, rows, width]
    mantissa_bits: int
    channels: slice
    symbols: slice


class LosslessCodec(Codec):
    name = "lossless"

    def encode(self, block: KVCache) -> bytes:
        parts, rows = _parts_of(block)
        symbols = np.empty(rows.sum(), np.uint8)
        pivots, modes = np.empty((2, len(rows)), np.uint8)
        counts = np.zeros((_native.FLOAT_CLASSES, MAX_SYMBOLS), np.uint32)
        pieces = []
        for words, mantissa_bits, channels, at in parts:
            pieces += section(
                _native.split_floats(words, mantissa_bits, symbols[at], pivots[channels], modes[channels], counts)
            )

        # Only the classes in use get tables, so they are numbered anew.
        used = counts.any(1)
        tables = (np.cumsum(used) - 1)[modes >> 1]
        modes = (tables << 1 | modes & 1).astype(np.uint8)
        frequencies = frequencies_from(counts[used])
        pieces += section(deflate(pivots.tobytes() + modes.tobytes())) + pack_tables(frequencies)
        pieces.append(EntropyCoder(frequencies).encode_symbols(symbols, Runs.of(tables, rows)))
        if sum(map(len, pieces)) >= block.nbytes:  # a few tokens do not pay for the side data
            return bytes([_RAW]) + RawCodec().encode(block)
        return b"".join([bytes([_CODED]), *pieces])

    def decode(self, payload: memoryview, layout: Layout, device: torch.device) -> KVCache:
        reader = PayloadReader(payload)
        kind = reader.number("u1")
        if kind == _RAW:
            return RawCodec().decode(reader.rest(), layout, device)
        if kind != _CODED:
            raise FormatError(f"its payload is of the unknown kind {kind}")

        block = KVCache.empty(layout)
        parts, rows = _parts_of(block)
        rests = [np.frombuffer(reader.section(), np.uint8) for _ in parts]
        side = PayloadReader(inflate(reader.section(), 2 * len(rows)))
        pivots, modes = side.array("u1", len(rows)), side.array("u1", len(rows))
        frequencies = read_tables(reader, _native.FLOAT_CLASSES)
        kernel = active_kernel()
        try:
            symbols = EntropyCoder(frequencies, kernel=kernel).decode_symbols(reader.rest(), Runs.of(modes >> 1, rows))
            for (words, mantissa_bits, channels, at), rest in zip(parts, rests, strict=True):
                _native.join_floats(symbols[at], pivots[channels], modes[channels], rest, mantissa_bits, words)
        except (UsageError, _native.DamagedStream) as error:  # the tables came from the payload too
            raise FormatError(str(error)) from None
        return block.to_device(device)


def _parts_of(block: KVCache) -> tuple[list[_Part], NDArray[np.int64]]:
    """Also returns each channel's number of rows. Arrays share the memory of contiguous CPU tensors."""
    parts, rows, channel, symbol = [], [], 0, 0
    for tensor in block.parts():
        if tensor.ndim != 3:  # a state
            tensor = tensor.reshape(1, -1, tensor.shape[-1] if tensor.ndim else 1)
        words = bits_of(tensor if tensor[0].is_contiguous() else tensor.contiguous())
        count = words.shape[0] * words.shape[2]
        mantissa_bits = FLOAT_TYPES[dtype_name(tensor.dtype)].mantissa_bits
        parts.append(_Part(words, mantissa_bits, slice(channel, channel + count), slice(symbol, symbol + words.size)))
        rows.append(np.full(count, words.shape[1], np.int64))
        channel, symbol = channel + count, symbol + words.size
    return parts, np.concatenate(rows)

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


class _Floats(NamedTuple):
    """A block's tensors. The arrays share the memory of CPU tensors with contiguous heads."""

    words: list[NDArray[Any]]  # each [heads, rows, width]
    mantissa_bits: list[int]
    rows: NDArray[np.int64]  # of each channel


class LosslessCodec(DirectCodec):
    name = "lossless"

    def encode_pieces(self, block: KVCache) -> list[Buffer]:
        (words, mantissa_bits, rows), kernel = _floats_of(block), active_kernel()
        symbols, side = np.empty(rows.sum(), np.uint8), np.empty((2, len(rows)), np.uint8)
        counts, (pivots, modes) = np.zeros((_native.FLOAT_CLASSES, MAX_SYMBOLS), np.uint32), side
        rest = _native.split_floats(kernel, words, mantissa_bits, symbols, pivots, modes, counts)

        # Only the classes in use get tables, so they are numbered anew.
        used = counts.any(1)
        tables = (np.cumsum(used) - 1)[modes >> 1]
        modes[:] = tables << 1 | modes & 1
        frequencies = frequencies_from(counts[used] + _UNSEEN)
        stream = EntropyCoder(frequencies, kernel=kernel).encode_symbols(symbols, Runs.of(tables, rows))
        opening = b"".join([bytes([_CODED]), *section(deflate(side.tobytes())), *pack_tables(frequencies)])
        pieces: list[Buffer] = [opening, *section(stream), rest.data]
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
    words, mantissa_bits, rows = _floats_of(block)
    side = PayloadReader(inflate(reader.section(), 2 * len(rows)))
    pivots, modes = side.array("u1", 2 * len(rows)).reshape(2, -1)
    frequencies = read_tables(reader, _native.FLOAT_CLASSES)
    try:
        symbols = EntropyCoder(frequencies, kernel=kernel).decode_symbols(reader.section(), Runs.of(modes >> 1, rows))
        _native.join_floats(
            kernel, symbols, pivots, modes, np.frombuffer(reader.rest(), np.uint8), mantissa_bits, words
        )
    except (UsageError, _native.DamagedStream) as error:  # the tables came from the payload too
        raise FormatError(str(error)) from None


def _floats_of(block: KVCache) -> _Floats:
    def plain(words: NDArray[Any]) -> NDArray[Any]:
        if words.ndim != 3:  # a state
            words = words.reshape(1, -1, words.shape[-1] if words.ndim else 1)
        return words if words[0].flags.c_contiguous else np.ascontiguousarray(words)

    tensors = list(block.parts())
    words = [plain(bits_of(tensor)) for tensor in tensors]
    heads, rows, widths = np.array([found.shape for found in words], np.int64).T
    return _Floats(
        words, [FLOAT_TYPES[dtype_name(t.dtype)].mantissa_bits for t in tensors], rows.repeat(heads * widths)
    )

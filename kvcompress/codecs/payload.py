"""Small tools for building and reading a codec's bytes."""

import struct
import threading
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from kvcompress.codecs.entropy import MAX_SYMBOLS, Buffer
from kvcompress.core.errors import FormatError

_LENGTH = struct.Struct("<I")
_ZSTD_GREATEST_RATIO = 2**15  # 4 bytes for a block of 128 KiB


def section(data: bytes) -> list[bytes]:
    """`data` behind its length, as pieces to join."""
    return [_LENGTH.pack(len(data)), data]


class PayloadReader:
    """Reads from the front, and raises `FormatError` instead of reading past the end."""

    def __init__(self, payload: Buffer) -> None:
        self._rest = memoryview(payload)

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise FormatError("its payload is cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def array(self, dtype: str, count: int) -> NDArray[Any]:
        """`dtype` is a NumPy name with its byte order, such as `<i2`."""
        return np.frombuffer(self.take(np.dtype(dtype).itemsize * count), dtype)

    def number(self, dtype: str) -> int:
        return int(self.array(dtype, 1)[0])

    def section(self) -> memoryview:
        return self.take(*_LENGTH.unpack(self.take(_LENGTH.size)))

    def rest(self) -> memoryview:
        return self.take(len(self._rest))

    def finish(self) -> None:
        if self._rest:
            raise FormatError(f"its payload has {len(self._rest)} bytes too many")


class _Contexts(threading.local):
    """Making one takes longer than using it, and it serves one thread at a time."""

    def __init__(self) -> None:
        self.compressor, self.decompressor = zstandard.ZstdCompressor(1), zstandard.ZstdDecompressor()


_contexts = _Contexts()


def deflate(data: bytes) -> bytes:
    """For small side data."""
    return _contexts.compressor.compress(data)


def inflate(data: Buffer, max_size: int) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= min(max_size, len(data) * _ZSTD_GREATEST_RATIO):
            raise FormatError("its side data declares an impossible size")
        return _contexts.decompressor.decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FormatError(f"its side data is damaged ({error})") from None


def pack_tables(frequencies: NDArray[np.uint16]) -> list[bytes]:
    """`[tables, 32]` frequencies as a section. Low and high bytes compress better apart."""
    return section(deflate(frequencies.astype("<u2").view(np.uint8).reshape(-1, 2).T.tobytes()))


def read_tables(reader: PayloadReader, most: int) -> NDArray[np.uint16]:
    planes = np.frombuffer(inflate(reader.section(), most * 2 * MAX_SYMBOLS), np.uint8)
    if len(planes) % (2 * MAX_SYMBOLS):
        raise FormatError("its tables are cut short")
    return np.ascontiguousarray(planes.reshape(2, -1).T).view("<u2").reshape(-1, MAX_SYMBOLS)

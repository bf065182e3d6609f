"""Large buffers that are used again: touching new pages takes longer than copying or decoding into them."""

import os
import weakref
from functools import cache
from io import BufferedReader, FileIO

import numpy as np
from numpy.typing import NDArray

from kvcompress.core.errors import UsageError
from kvcompress.core.quantities import parse_size

# Bytes that never change. Large ones are a view of a borrowed buffer.
Value = bytes | memoryview

# The C library keeps smaller ones by itself.
SMALLEST_BORROWED = 2**18
ALIGNMENT = 64

_DEFAULT_SPARE = "256MiB"
_SIZES_PER_OCTAVE = 32

# By `id`, oldest first. A buffer may come back in the middle of any line, so no lock is taken, and `pop` settles races.
_spare: dict[int, NDArray[np.uint8]] = {}

# glibc gives freed memory back to the system beyond twice the largest block that it has ever freed, up to 32 MiB.
# Until a process has freed a large one, as this line does, each frame's scratch space would lie in new pages.
np.empty(2**25 - 2**16, np.uint8)


def borrow(size: int) -> NDArray[np.uint8]:
    """Bytes whose values are not set. They are lent again once this array and every view of it are gone."""
    if size < SMALLEST_BORROWED:
        return np.empty(size, np.uint8)
    unit = (1 << size.bit_length() - 1) // _SIZES_PER_OCTAVE
    block = _take(size + -size % unit + ALIGNMENT)
    # Through a memoryview, since views of a plain view would refer to the block, and not to what was lent.
    lent = np.frombuffer(block.data, np.uint8, size, -block.ctypes.data % ALIGNMENT)
    weakref.finalize(lent, _give_back, block, _spare_limit()).atexit = False
    return lent


def read_value(file: BufferedReader | FileIO, size: int) -> Value:
    """Shorter than `size` only if the file is."""
    if size < SMALLEST_BORROWED:
        return file.read(size)
    buffer, filled = borrow(size).data, 0
    while filled < size and (count := file.readinto(buffer[filled:])):
        filled += count
    return buffer[:filled].toreadonly()


def _take(size: int) -> NDArray[np.uint8]:
    for key, block in reversed(_spare.copy().items()):  # the newest may still be in the processor's cache
        if len(block) == size and _spare.pop(key, None) is not None:
            return block
    return np.empty(size, np.uint8)  # in huge pages, from 4 MiB on


def _give_back(block: NDArray[np.uint8], limit: int) -> None:
    if len(block) > limit:
        return
    _spare[id(block)] = block
    held = _spare.copy()
    excess = sum(map(len, held.values())) - limit
    for key, oldest in held.items():
        if excess <= 0:
            return
        _spare.pop(key, None)
        excess -= len(oldest)


@cache
def _spare_limit() -> int:
    given = os.environ.get("KVCOMPRESS_SPARE_MEMORY") or _DEFAULT_SPARE
    try:
        return 0 if given == "0" else parse_size(given)
    except UsageError as error:
        raise UsageError(f"KVCOMPRESS_SPARE_MEMORY: {error}") from None

"""The largest caches that are read or made. They bound what a file can make us allocate. docs/files.md lists them."""

from kvcompress.core.errors import InputError

POSITIONS = 2**24
LAYERS = 1024
HEADS = 1024
WIDTH = 2**16
TENSORS = 16  # in a layer, and as many states
STATE_AXES = 8
FRAME_BYTES = 2**32 - 2**20  # decoded


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} are more than the limit of {limit:,}")

"""The bytes that tiers hold. Each value names its own key, so one under another key is damaged. Needs no torch."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import xxhash

from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.frame_header import Frame, PackedLayout, pack_frame
from kvcompress.codecs.records import Pieces, Record, checksum_of, pack_record, split_records
from kvcompress.core.errors import FormatError
from kvcompress.core.layout import ModelId
from kvcompress.core.memory import SMALLEST_BORROWED, Value, borrow
from kvcompress.kernels import _native

Facts = TypeVar("Facts")

_ENTRY_TAG, _PINNED_TAG = b"KVCN", b"KVCP"


# An arena's note on a value. `BARE + n` says that from byte n on it is the payload of the one frame that its key names.
UNVERIFIED, VERIFIED, BARE = 0, 1, 2

# Its version makes readers of format 1 leave it alone.
MARKER_VALUE = pack_record(_ENTRY_TAG, None, version=2)


class Packed(NamedTuple):
    """A chunk's entries by key, their notes, and their size when decoded."""

    values: dict[str, Value]
    notes: list[int]
    raw_bytes: int

    @property
    def size(self) -> int:
        return sum(map(len, self.values.values()))


class ShapeFacts(NamedTuple):
    """Pinned for each model, so that its entries can be named and fetched without loading it."""

    model: ModelId
    shape: PackedLayout


def pack_entry(key: str, frames: Sequence[Pieces], room: memoryview | None = None) -> Value:
    """It is made at the end of `room` if it fits, where its last piece may lie already."""
    opening = pack_record(_ENTRY_TAG, (key, _seal(map(checksum_of, frames))))
    pieces = [opening, *(piece for frame in frames for piece in frame)]
    size = sum(map(len, pieces))
    if size < SMALLEST_BORROWED:
        return b"".join(pieces)
    joined = room[-size:] if room and size <= len(room) else borrow(size).data
    _native.join_into(pieces, joined)
    return joined.toreadonly()


def entry_of(key: str, frames: Iterable[Frame]) -> Value:
    """For frames that were opened, which get their headers and checksums anew."""
    return pack_entry(key, [pack_frame(frame.representation, frame.layout, frame.payload) for frame in frames])


def open_entry(key: str, value: Value, *, is_verified: bool = False) -> list[Frame]:
    """Raises `FormatError` for damage, and `UnsupportedError` for what a newer version wrote."""
    records = split_records(value)
    (named, seal), _ = _first(next(records, None)).open(_ENTRY_TAG, tuple[str, int])
    rest = list(records)
    if named != key or seal != _seal(record.checksum for record in rest):
        raise FormatError("it belongs under another key, or has lost frames")
    return [Frame.open(record, is_verified=is_verified) for record in rest]


def pack_fork(key: str, end: int, names: Sequence[bytes]) -> bytes:
    return pack_record(_ENTRY_TAG, (key, (end, names)), version=2)


def open_fork(key: str, value: Value) -> tuple[int, list[bytes]]:
    """The end of the entries that it leads to, and their prompt's hashes."""
    return _open_named(_ENTRY_TAG, key, value, tuple[int, list[bytes]])[0]


def pack_pinned(key: str, facts: object, payload: Buffer = b"") -> bytes:
    return pack_record(_PINNED_TAG, (key, facts), payload)


def open_pinned(key: str, value: Value, facts_type: type[Facts]) -> tuple[Facts, memoryview]:
    return _open_named(_PINNED_TAG, key, value, facts_type)


def _open_named(tag: bytes, key: str, value: Value, facts_type: type[Facts]) -> tuple[Facts, memoryview]:
    record = _first(next(split_records(value), None))
    (named, facts), payload = record.open(tag, tuple[str, facts_type])  # type: ignore[valid-type]
    if named != key or len(record.data) != len(value):
        raise FormatError("it belongs under another key, or other bytes follow it")
    return facts, payload


def _first(record: Record | None) -> Record:
    if record is None:
        raise FormatError("it is empty, cannot be read, or fails authentication")
    return record


def _seal(checksums: Iterable[bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(checksums))

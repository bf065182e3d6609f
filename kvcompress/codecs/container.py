"""The `.kvc` container: a header record, frames, and an end record that seals their order. Needs no torch."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, Self, cast

import msgspec
import numpy as np
import xxhash
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.frame_header import Frame, PackedLayout, Representation, StoredRepresentation
from kvcompress.codecs.payload import deflate, inflate
from kvcompress.codecs.records import Pieces, checksum_of, pack_record, read_record
from kvcompress.core.errors import FormatError, ProfileError, UnsupportedError
from kvcompress.core.layout import LayerLayout, Layout, ModelId
from kvcompress.core.tensor_file import reading_back
from kvcompress.dumps.formats import CONTAINER_TAG

_END_TAG = b"KVCE"


class _FileHeader(Struct, frozen=True):
    representation: StoredRepresentation
    layout: PackedLayout
    model: ModelId | None
    lossy: bool
    notes: dict[str, str]


def write_container(
    file: BinaryIO,
    layout: Layout,
    token_ids: NDArray[np.int64] | None,
    representation: Representation,
    frames: Iterable[Pieces],
) -> int:
    """`layout` describes the cache as it will be once decoded. Returns the bytes written."""
    header = _FileHeader(representation.stored, PackedLayout.of(layout), layout.model, layout.lossy, layout.notes)
    with reading_back():
        msgspec.msgpack.decode(msgspec.msgpack.encode(header), type=_FileHeader)
    # Byte planes, since the high bytes of ids are nearly constant.
    ids = b"" if token_ids is None else deflate(token_ids.astype("<u4").view(np.uint8).reshape(-1, 4).T.tobytes())
    seal = xxhash.xxh3_64()

    def write(record: Pieces) -> int:
        seal.update(checksum_of(record))
        return sum(map(file.write, record))

    written = write([pack_record(CONTAINER_TAG, header, ids, representation.version)])
    written += sum(map(write, frames))
    return written + file.write(pack_record(_END_TAG, seal.intdigest()))


class Container:
    """Reads a `.kvc` file from an open, seekable stream. `name` is for messages."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name = file, name
        self.stored_bytes = file.seek(0, io.SEEK_END)
        file.seek(0)
        if file.read(len(CONTAINER_TAG)) != CONTAINER_TAG:
            raise FormatError(f"{name} is {'not a .kvc file' if self.stored_bytes else 'empty'}")
        file.seek(0)
        with self.naming("its header"):
            record = read_record(file, self.stored_bytes)
            header, ids = record.open(CONTAINER_TAG, _FileHeader)
            self.layout = replace(header.layout.unpack(), model=header.model, lossy=header.lossy, notes=header.notes)
            self.token_ids = self._unpack_ids(ids) if ids else None
        self.representation = Representation(*header.representation, record.version)
        self._header_checksum, self._frames_start = record.checksum, file.tell()

    @classmethod
    def of_bytes(cls, data: Buffer, name: str) -> Self:
        """Its frames are views of `data`."""
        return cls(cast(BinaryIO, _MemoryFile(data)), name)

    def _unpack_ids(self, packed: memoryview) -> NDArray[np.int64]:
        planes = np.frombuffer(inflate(packed, 4 * self.layout.tokens), np.uint8)
        if len(planes) != 4 * self.layout.tokens:
            raise FormatError("its token ids are cut short")
        return np.ascontiguousarray(planes.reshape(4, -1).T).view("<u4").reshape(-1).astype(np.int64)

    def frames(self) -> Iterator[Frame]:
        """Each frame, verified. That they are all there is known only once the last has been taken."""
        self._file.seek(self._frames_start)
        seal, coverage, number = xxhash.xxh3_64(self._header_checksum), _Coverage(self.layout), 0
        while True:
            with self.naming(f"frame {number}"):
                record = read_record(self._file, self.stored_bytes)
                if record.tag == _END_TAG:
                    break
                frame = Frame.open(record)
                coverage.add(frame.layout)
            seal.update(record.checksum)
            number += 1
            yield frame
        with self.naming("its end"):
            if record.open(_END_TAG, int)[0] != seal.intdigest() or not coverage.complete:
                raise FormatError("frames are missing, out of order or from another file")
            if self._file.tell() != self.stored_bytes:
                raise FormatError("other bytes follow it")

    @contextmanager
    def naming(self, place: str) -> Iterator[None]:
        """Puts the file's name into errors."""
        try:
            yield
        except FormatError as error:
            raise FormatError(f"{self.name} is damaged or truncated at {place}: {error}") from None
        except (UnsupportedError, ProfileError) as error:
            raise type(error)(f"cannot read {self.name}: {error}") from None


class _MemoryFile:
    """Unlike `io.BytesIO`, it copies nothing."""

    def __init__(self, data: Buffer) -> None:
        self._data, self._at = memoryview(data).cast("B"), 0

    def read(self, size: int) -> memoryview:
        found = self._data[self._at : self._at + size]
        self._at += len(found)
        return found

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (len(self._data) if whence == io.SEEK_END else 0)
        return self._at

    def tell(self) -> int:
        return self._at


def _kind(layer: LayerLayout) -> tuple[object, ...]:
    return layer.total_heads, layer.tensors, layer.window


class _Coverage:
    """Checks that frames fill a layout exactly once, so that no value is left unset."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # For each layer and head, the position that its next frame must start at.
        self._next = {
            index: dict.fromkeys(layer.head_range, layout.positions(index).start)
            for index, layer in layout.layers.items()
            if layer.tensors
        }
        self._states = {i: layer.states for i, layer in layout.layers.items() if layer.states}

    def add(self, part: Layout) -> None:
        for index, layer in part.layers.items():
            if layer.states:
                fits = part.end == self._layout.end and self._states.pop(index, None) == layer.states
            else:
                heads = self._next.get(index, {})
                fits = all(heads.get(head) == part.start for head in layer.head_range) and part.end <= self._layout.end
                fits = fits and _kind(layer) == _kind(self._layout.layers[index])
                heads.update(dict.fromkeys(layer.head_range, part.end))
            if not fits:
                raise FormatError(f"its part of layer {index} is not the one that the file's header leads to")

    @property
    def complete(self) -> bool:
        reached = {position for heads in self._next.values() for position in heads.values()}
        return not self._states and reached <= {self._layout.end}

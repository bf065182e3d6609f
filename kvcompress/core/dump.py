"""Dumps: uncompressed caches as safetensors files, read and written a block at a time."""

import json
import struct
from math import prod
from typing import Any, BinaryIO

import torch

from kvcompress.core.cache import KVCache, as_token_ids, layer_like, token_ids_in
from kvcompress.core.dtypes import FLOAT_TYPES
from kvcompress.core.dump_layout import TOKEN_IDS, ShardPlace, metadata_of, read_dump_layout, tensor_name
from kvcompress.core.errors import InputError
from kvcompress.core.files import PathLike, whole_output
from kvcompress.core.layout import Layout
from kvcompress.core.tensor_file import open_tensors
from kvcompress.core.tensors import bytes_of


class Dump:
    """A dump on disk, as a `CacheSource`."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.layout, self.place = read_dump_layout(path)
        with self._open() as file:
            names = file.keys()
            try:
                self.token_ids = as_token_ids(file.get_tensor(TOKEN_IDS)).clone() if TOKEN_IDS in names else None
            except InputError as error:
                raise InputError(f"{path}: {error}") from None

    def _open(self) -> Any:
        return open_tensors(self.path, "cache dump", "pt")

    def read(self, part: Layout) -> KVCache:
        # Mapped for each read and copied, so that pages already read do not stay in the process.
        with self._open() as file:
            layers = {}
            for index, layer in part.layers.items():
                where = self.layout.locate(index, layer.head_range, part.positions(index))
                layers[index] = layer_like(
                    layer,
                    {t.name: file.get_tensor(tensor_name(index, t))[where].clone() for t in layer.tensors},
                    {s.name: file.get_tensor(tensor_name(index, s)).clone() for s in layer.states},
                )
        return KVCache.of(part, layers, token_ids_in(self, part))


def load_dump(path: PathLike) -> KVCache:
    dump = Dump(path)
    return dump.read(dump.layout)


def save_dump(cache: KVCache, path: PathLike) -> None:
    with whole_output(path) as staged, staged.open("wb") as file:
        DumpWriter(file, cache.layout, cache.token_ids).write(cache)


class DumpWriter:
    """Takes blocks, which together must fill `layout`. The safetensors library cannot write in parts."""

    def __init__(
        self, file: BinaryIO, layout: Layout, token_ids: torch.Tensor | None, place: ShardPlace | None = None
    ) -> None:
        self._file, self._layout = file, layout
        self._offsets = _write_header(file, layout, metadata_of(layout, place), has_ids=token_ids is not None)
        if token_ids is not None:
            file.write(bytes_of(token_ids))

    def write(self, block: KVCache) -> None:
        """Layers and heads that are not in the dump's layout are passed over."""
        block = block.read(block.layout.shared_with(self._layout))
        for index, part in block.layout.layers.items():
            heads, positions = self._layout.locate(index, part.head_range, block.layout.positions(index))
            for tensor in part.tensors:
                for head, values in enumerate(block.layers[index].tensors[tensor.name], heads.start):
                    row = head * self._layout.layers[index].tokens + positions.start
                    self._file.seek(self._offsets[tensor_name(index, tensor)] + row * tensor.width * tensor.item_size)
                    self._file.write(bytes_of(values))
            for state in part.states:
                self._file.seek(self._offsets[tensor_name(index, state)])
                self._file.write(bytes_of(block.layers[index].states[state.name]))


def _write_header(file: BinaryIO, layout: Layout, metadata: dict[str, str], has_ids: bool) -> dict[str, int]:
    """Returns each tensor's offset in the file. The token ids come first."""
    entries: list[tuple[str, int, str, tuple[int, ...]]] = [(TOKEN_IDS, 8, "I64", (layout.tokens,))] if has_ids else []
    for index, layer in layout.layers.items():
        shapes = [*map(layer.shape_of, layer.tensors), *(state.shape for state in layer.states)]
        for part, shape in zip(layer.parts, shapes, strict=True):
            entries.append((tensor_name(index, part), part.item_size, FLOAT_TYPES[part.dtype].safetensors_name, shape))

    header: dict[str, object] = {"__metadata__": metadata}
    offsets, end = {}, 0
    # Wider types first, so that every tensor is aligned.
    for name, item_size, dtype, shape in sorted(entries, key=lambda entry: -entry[1]):
        offsets[name], end = end, end + item_size * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offsets[name], end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data_start = file.write(struct.pack("<Q", len(text)) + text)
    return {name: data_start + offset for name, offset in offsets.items()}

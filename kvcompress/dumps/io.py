"""Dumps: uncompressed caches in files. Ours are safetensors, and are written a block at a time."""

import json
import os
import struct
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import torch

from kvcompress.core.cache import KVCache, TokenIds, require_cache
from kvcompress.core.dtypes import FLOAT_TYPES
from kvcompress.core.errors import InputError, UsageError
from kvcompress.core.files import PathLike, whole_output
from kvcompress.core.layout import Layout
from kvcompress.core.tensors import bytes_of
from kvcompress.dumps.formats import WRITTEN, warn_if_misnamed, write_dump_file
from kvcompress.dumps.hints import DumpHints, ModelShape, Target, parse_axes
from kvcompress.dumps.layout import TOKEN_IDS, ShardPlace, metadata_of, tensor_name
from kvcompress.dumps.sets import dump_paths, find_caches, only_cache
from kvcompress.dumps.token_ids import as_id_rows

# The safetensors library reads none longer.
_LONGEST_HEADER = 10**8


def load_dump(
    path: PathLike | Sequence[PathLike],
    *,
    layout: str | None = None,
    config: Any = None,
    token_ids: TokenIds | None = None,
    shards: bool = False,
    row: int | None = None,
    block_size: int | None = None,
) -> KVCache:
    """One cache, from our dump or another program's file, or from a folder or list of its shards.

    Where a file's axes are ambiguous, give their `layout`, such as `"tokens,heads,dim"`, or the model's Transformers
    `config`, which llama.cpp's files need too. `shards` joins rank files that carry no metadata, and `row` chooses one
    sequence of a batch. `block_size` is for what vLLM's example connector wrote on a CPU.
    """
    inputs = [Path(path)] if isinstance(path, str | os.PathLike) else [Path(one) for one in path]
    if not inputs:
        raise UsageError("there are no dumps to load")
    hints = DumpHints(
        None if layout is None else parse_axes(layout),
        _shape_from(config),
        None if token_ids is None else as_id_rows(token_ids),
        shards,
        row,
        block_size=block_size,
    )
    paths = dump_paths(inputs)
    source = only_cache(find_caches(paths, hints, lone_shard=paths == inputs[:1]), ", ".join(map(str, inputs)))
    return source.read(source.layout)


def save_dump(
    cache: KVCache,
    path: PathLike,
    *,
    format: str = "safetensors",
    config: Any = None,
    dtype: torch.dtype | None = None,
    flash_attn: bool | None = None,
    streams: int | None = None,
    session: bool | None = None,
) -> None:
    """Writes a cache uncompressed: as our `safetensors` dump, or as `pt`, `llama.cpp` or `mlx`.

    llama.cpp's files need the model's Transformers `config`. The last three arguments say how llama.cpp will be run.
    """
    require_cache(cache)
    warn_if_misnamed(path, WRITTEN.get(format, ".safetensors"))
    target = Target(_shape_from(config), None, dtype, flash_attn, streams, session)
    with whole_output(path) as staged, staged.open("wb") as file:
        if format != "safetensors":
            write_dump_file(file, cache, format, target)
            return
        target.require_plain()
        cache = cache.to_dtype(dtype) if dtype else cache
        DumpWriter(file, cache.layout, cache.token_ids).write(cache)


def _shape_from(config: Any) -> Callable[[], ModelShape] | None:
    if isinstance(config, str | os.PathLike):
        raise UsageError(f"config is the model's config itself, as from AutoConfig.from_pretrained({str(config)!r})")
    return None if config is None else partial(ModelShape.of, config)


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
    if len(text) > _LONGEST_HEADER:
        raise InputError(f"the cache's notes are too long for a dump, whose header holds {_LONGEST_HEADER:,} bytes")
    data_start = file.write(struct.pack("<Q", len(text)) + text)
    return {name: data_start + offset for name, offset in offsets.items()}

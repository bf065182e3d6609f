"""llama.cpp's slot and session files. docs/guides/local-engines.md describes them."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from kvcompress.core import limits
from kvcompress.core.dtypes import FLOAT_TYPES, torch_dtype
from kvcompress.core.errors import FormatError, InputError, MismatchError, UnsupportedError, UsageError, prefixed
from kvcompress.core.files import PathLike
from kvcompress.core.layout import Count, Layout
from kvcompress.core.progress import log
from kvcompress.dumps.files import Described, DumpFile, Order
from kvcompress.dumps.forms import RAW_NAMES, form_in, note_of, require_arranged
from kvcompress.dumps.hints import DumpHints, ModelShape, Target
from kvcompress.dumps.layout import TOKEN_IDS, VERSION, LayerMetadata, Metadata
from kvcompress.dumps.names import ROLES

if TYPE_CHECKING:
    import torch

    from kvcompress.core.cache import KVCache

SLOT, SESSION = b"qsgg", b"nsgg"
_VERSIONS = {SLOT: 2, SESSION: 9}
_MOST_STREAMS = 256
_TYPES = {0: "float32", 1: "float16", 30: "bfloat16"}
_QUANTISED = {2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl"}
# Its cache for windows has room for a window and one batch, which is 512 tokens by default.
_BEYOND_WINDOW = 256


class _Architecture(NamedTuple):
    name: str
    interleaved: bool = False  # its converter reorders each head's key channels, so that RoPE turns neighbours
    has_window_cache: bool = False


# By Transformers' model type.
_ARCHITECTURES = {
    "llama": _Architecture("llama", interleaved=True),
    "mistral": _Architecture("llama", interleaved=True),
    "mixtral": _Architecture("llama", interleaved=True),
    "granite": _Architecture("granite", interleaved=True),
    "olmo": _Architecture("olmo", interleaved=True),
    "smollm3": _Architecture("smollm3", interleaved=True),
    "olmo2": _Architecture("olmo2"),
    "phi3": _Architecture("phi3"),
    "qwen2": _Architecture("qwen2"),
    "qwen3": _Architecture("qwen3"),
    "qwen3_moe": _Architecture("qwen3moe"),
    "gemma": _Architecture("gemma"),
    "gemma2": _Architecture("gemma2", has_window_cache=True),
    "gemma3_text": _Architecture("gemma3", has_window_cache=True),
}


class _Section(Struct, frozen=True):
    """Layers that share cells: those with full attention, and then those with a window."""

    layers: list[Count]
    runs: list[tuple[Count, Count]]  # the cells' positions, as first and count


class _Form(Struct, frozen=True, omit_defaults=True):
    sections: list[_Section]
    interleaved: bool
    session_of: str | None = None  # a session file names its architecture
    streams: Annotated[int, Meta(ge=1, le=_MOST_STREAMS)] = 1
    stream: Count = 0
    sequence: Count = 0
    transposed: bool = False
    listed_ids: list[Annotated[int, Meta(ge=0, lt=2**32)]] | None = None  # if they are not one for each position


class _Rows(NamedTuple):
    """One layer's keys or values."""

    dtype: str
    width: int
    offset: int
    transposed: bool


class _Cells(NamedTuple):
    streams: int
    stream: int
    sequence: int
    positions: NDArray[np.int64]
    layers: list[tuple[_Rows, _Rows]]


class LlamaCppFile(DumpFile):
    """Without the model, a layer is one head of raw rows."""

    format = "llama.cpp"

    def __init__(self, path: PathLike, hints: DumpHints) -> None:
        self._path = path
        with Path(path).open("rb") as file, prefixed(f"{path}: ", FormatError, UnsupportedError):
            self._ids, session_of, found = _Parser(file).parse()
            model = hints.model() if hints.model else None
            numbers = _layer_numbers(found, model)
            interleaved = bool(model and _architecture_of(model, session_of).interleaved)
            self._describe(found, numbers, model, interleaved)
        first = found[0]
        start, end = int(first.positions.min()), int(first.positions.max()) + 1
        windows = {i: LayerMetadata(window=window) for i, window in enumerate(model.windows if model else ())}
        self.metadata = Metadata(VERSION, start=start, end=end, layers=windows)
        # With more positions than ids, some token was computed twice, and which one is unknown.
        if not start and len(self._ids) >= end:
            self.tensors[TOKEN_IDS] = Described("int64", (end,))
        form = _Form(
            [_Section(layers, _runs(cells.positions)) for layers, cells in zip(numbers, found, strict=True)],
            interleaved,
            session_of,
            first.streams,
            first.stream,
            first.sequence,
            any(values.transposed for cells in found for _, values in cells.layers),
            None if not start and len(self._ids) == end else self._ids.tolist(),
        )
        self.notes = note_of(self.format, form)
        if model and len(form.sections[0].runs) > 1:
            log.warning(
                "%s has its cells out of order. If that is from a context shift, it is not its ids' cache.", path
            )

    def _describe(
        self, found: list[_Cells], numbers: list[list[int]], model: ModelShape | None, interleaved: bool
    ) -> None:
        self.tensors, self.orders, self._rows = {}, {}, {}
        for layers, cells in zip(numbers, found, strict=True):
            slots = np.argsort(cells.positions)
            for index, pair in zip(layers, cells.layers, strict=True):
                for role, rows in zip(ROLES if model else RAW_NAMES, pair, strict=True):
                    heads, width = (model.heads[0], model.head_dim) if model else (1, rows.width)
                    if heads * width != rows.width:
                        raise MismatchError(
                            f"layer {index}'s rows have {rows.width} channels, but the model has {heads} KV heads "
                            f"of {width}"
                        )
                    name = f"layers.{index}.{role}"
                    channels = np.r_[0:width:2, 1:width:2] if interleaved and role == "key" else None
                    self.tensors[name] = Described(rows.dtype, (heads, len(slots), width))
                    self.orders[name], self._rows[name] = Order(slots, channels), rows

    def get(self, name: str) -> torch.Tensor:
        import torch

        dtype, shape = self.tensors[name]
        if name == TOKEN_IDS:
            return torch.from_numpy(self._ids[: shape[0]])
        (heads, tokens, width), rows = shape, self._rows[name]
        size = tokens * rows.width * FLOAT_TYPES[dtype].size
        values = torch.from_numpy(np.memmap(self._path, np.uint8, "c", rows.offset, size)).view(torch_dtype(dtype))
        if rows.transposed:
            return values.view(heads, width, tokens).mT
        return values.view(tokens, heads, width).transpose(0, 1)

    @staticmethod
    def write(file: BinaryIO, cache: KVCache, target: Target) -> None:
        from kvcompress.core.tensors import bytes_of

        form, cache = _form_for(cache, target)
        if cache.layout.lossy:
            log.warning("llama.cpp's files cannot say that a cache is lossy, so do not store this one as exact.")
        ids = form.listed_ids
        if ids is None:
            ids = _ids_of(cache)
        magic = SESSION if form.session_of else SLOT
        file.write(magic + _words(_VERSIONS[magic], len(ids), *ids))
        if form.session_of:
            file.write(_words(len(name := form.session_of.encode())) + name)
        for section in form.sections:
            positions = _positions(section.runs)
            file.write(_words(form.streams, *[0] * form.stream, len(positions)))
            file.write(np.stack(np.broadcast_arrays(positions, 1, form.sequence), 1).astype("<u4").tobytes())
            file.write(_words(form.transposed, len(section.layers)))
            for is_value in (False, True):
                for index in section.layers:
                    kind = cache.layout.layers[index].tensors[is_value]
                    rows = cache.layers[index].tensors[kind.name][:, positions - cache.layout.positions(index).start]
                    if form.interleaved and not is_value:
                        rows = rows.unflatten(2, (2, -1)).mT
                    rows = rows.transpose(0, 1).flatten(1)
                    file.write(_words(_type_number(kind.dtype)))
                    if is_value and form.transposed:
                        file.writelines([_words(kind.item_size, rows.shape[1]), bytes_of(rows.T)])
                    else:
                        file.writelines([struct.pack("<Q", rows.shape[1] * kind.item_size), bytes_of(rows)])
            file.write(_words(*[0] * (form.streams - form.stream - 1)))


class _Parser:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, 2)
        file.seek(0)

    def parse(self) -> tuple[NDArray[np.int64], str | None, list[_Cells]]:
        """The token ids, a session's architecture, and each section."""
        magic = self._take(4)
        self._kind = f"llama.cpp {'slot' if magic == SLOT else 'session'} file"
        if (version := self._word()) != _VERSIONS[magic]:
            raise UnsupportedError(f"it is a {self._kind} of version {version}, and only {_VERSIONS[magic]} is read")
        ids = self._words(self._word())
        session_of = self._take(self._word()).decode("ascii", "backslashreplace") if magic == SESSION else None
        found = [self._section()]
        if self._left:
            found.append(self._section())
        ends = {int(cells.positions.max()) for cells in found}
        self._expect(not self._left and len(ends) == len({cells[:3] for cells in found}) == 1)
        return ids, session_of, found

    def _section(self) -> _Cells:
        streams, used = self._word(), []
        self._expect(0 < streams <= _MOST_STREAMS)
        for stream in range(streams):
            if count := self._word():
                used.append(_Cells(streams, stream, *self._cells(count), self._layers(count)))
        if len(used) > 1:
            raise UnsupportedError(f"it holds {len(used)} sequences; save one slot at a time")
        if not used:
            raise InputError(f"this {self._kind} holds no tokens")
        return used[0]

    def _cells(self, count: int) -> tuple[int, NDArray[np.int64]]:
        """Each has a position, how many sequences use it, and those."""
        first = self._words(3)
        self._expect(first[1] == 1 and count <= limits.POSITIONS)
        positions, users, sequences = np.r_[first, self._words(3 * count - 3)].reshape(-1, 3).T
        self._expect(bool((users == 1).all() and (sequences == first[2]).all()) and first[2] < _MOST_STREAMS)
        self._expect(bool((np.diff(np.sort(positions)) == 1).all()))
        return int(first[2]), positions

    def _layers(self, cells: int) -> list[tuple[_Rows, _Rows]]:
        transposed, count = self._word(), self._word()
        self._expect(transposed < 2 and count <= limits.LAYERS)
        keys = [self._rows(cells, False) for _ in range(count)]
        if count and not self._left:
            raise UnsupportedError("it has keys and no values, as for a model with latents (MLA), which is not read")
        return [(key, self._rows(cells, bool(transposed))) for key in keys]

    def _rows(self, cells: int, transposed: bool) -> _Rows:
        if (number := self._word()) in _QUANTISED:
            raise UnsupportedError(
                f"its cache is quantised to {_QUANTISED[number]}, which is not read; "
                "run llama.cpp without --cache-type-k and --cache-type-v"
            )
        self._expect(number in _TYPES)
        size, low, high = FLOAT_TYPES[_TYPES[number]].size, self._word(), self._word()
        self._expect(low == size if transposed else not (high or low % size))
        rows = _Rows(_TYPES[number], high if transposed else low // size, self._file.tell(), transposed)
        self._expect(rows.width > 0)
        self._file.seek(self._within(cells * rows.width * size), 1)
        return rows

    def _expect(self, holds: bool) -> None:
        if not holds:
            raise UnsupportedError(
                f"this {self._kind} is not one sequence of keys and values as build 9222 writes them (at byte "
                f"{self._file.tell():,}); recurrent state, images' positions and older builds' files are not read"
            )

    @property
    def _left(self) -> int:
        return self._size - self._file.tell()

    def _within(self, size: int) -> int:
        if size > self._left:
            raise FormatError(f"it is cut short: it declares {size:,} more bytes, and {self._left:,} follow")
        return size

    def _take(self, size: int) -> bytes:
        return self._file.read(self._within(size))

    def _words(self, count: int) -> NDArray[np.int64]:
        return np.frombuffer(self._take(4 * count), "<u4").astype(np.int64)

    def _word(self) -> int:
        return int(self._words(1)[0])


def _architecture_of(model: ModelShape, named: str | None = None) -> _Architecture:
    if (found := _ARCHITECTURES.get(model.model_type)) is None:
        raise UnsupportedError(
            f"llama.cpp's order of key channels is known for {', '.join(_ARCHITECTURES)}, but not for "
            f"{model.model_type}; without --model, its files can still be compressed losslessly"
        )
    if named not in (None, found.name):
        raise MismatchError(f"it is from a {named} model, but the given one is a {found.name} in llama.cpp")
    return found


def _sections_of(model: ModelShape, has_window_cache: bool) -> list[list[int]]:
    if not has_window_cache:
        return [list(range(model.layers))]
    return [[i for i, window in enumerate(model.windows) if bool(window) == slides] for slides in (False, True)]


def _layer_numbers(found: list[_Cells], model: ModelShape | None) -> list[list[int]]:
    counts = [len(cells.layers) for cells in found]
    if not any(counts):
        raise InputError("it holds no layers")
    if model is None:
        return [list(range(sum(counts[:n]), sum(counts[: n + 1]))) for n in range(len(counts))]
    numbers = _sections_of(model, len(found) > 1)
    if counts != list(map(len, numbers)):
        held, wanted = (" full and ".join(map(str, sizes)) for sizes in (counts, map(len, numbers)))
        raise MismatchError(f"it has {held}{' sliding' * (len(found) > 1)} layers, but the model has {wanted}")
    return numbers


def _form_for(cache: KVCache, target: Target) -> tuple[_Form, KVCache]:
    """That of the file that it came from, if the cache still fits that, with the target's changes."""
    form = form_in(cache.layout, LlamaCppFile.format, _Form)
    if form is None or not _fits(form, cache.layout):
        form = _new_form(cache.layout, target)
        cache = cache if target.dtype else cache.to_dtype(torch_dtype("float16"))
    if target.flash_attn is not None:
        form = replace(form, transposed=not target.flash_attn)
    if target.streams is not None:
        if not 0 < target.streams <= _MOST_STREAMS:
            raise UsageError(f"llama.cpp has from 1 to {_MOST_STREAMS} streams")
        form = replace(form, streams=target.streams, stream=0, sequence=0)
    if target.session is False:
        form = replace(form, session_of=None)
    elif target.session and not form.session_of:
        form = replace(form, session_of=_architecture_of(target.shape()).name, streams=1, stream=0, sequence=0)
    return form, cache


def _fits(form: _Form, layout: Layout) -> bool:
    if sorted(index for section in form.sections for index in section.layers) != list(layout.layers):
        return False
    for section in form.sections:
        count = sum(count for _, count in section.runs)
        if count > layout.tokens or sorted(_positions(section.runs)) != list(range(layout.end - count, layout.end)):
            return False
        for layer in (layout.layers[index] for index in section.layers):
            is_pair = len(layer.tensors) == 2 and not (form.interleaved and layer.tensors[0].width % 2)
            if layer.tokens != count or not is_pair:
                return False
    return form.stream < form.streams


def _new_form(layout: Layout, target: Target) -> _Form:
    require_arranged(layout)
    model = target.shape()
    architecture = _architecture_of(model)
    model.require_shape(layout)
    sections: list[_Section] = []
    for layers in _sections_of(model, architecture.has_window_cache and any(model.windows)):
        window = model.windows[layers[0]] if sections else None
        held = min((layout.layers[index].tokens for index in layers), default=layout.tokens)
        if held < min(window or layout.end, layout.end):
            raise InputError(
                f"llama.cpp needs the last {min(window or layout.end, layout.end)} tokens of layer {layers[0]}, "
                f"but the cache holds {held}" + "; `extract` keeps enough" * bool(window)
            )
        count = min(held, window + _BEYOND_WINDOW) if window else held
        sections.append(_Section(layers, [(layout.end - count, count)]))
    return _Form(sections, architecture.interleaved)


def _ids_of(cache: KVCache) -> list[int]:
    if cache.token_ids is None or not cache.tokens:
        raise InputError("llama.cpp's files list their token ids, and the cache has none; give --token-ids to compress")
    if cache.token_ids.max() >= 2**31:
        raise UnsupportedError("the cache's prompt has images, which llama.cpp's files cannot hold")
    return cache.token_ids.tolist()


def _type_number(dtype: str) -> int:
    if dtype not in _TYPES.values():
        raise UsageError(f"llama.cpp keeps a cache in {', '.join(_TYPES.values())}, not in {dtype}")
    return next(number for number, name in _TYPES.items() if name == dtype)


def _runs(positions: NDArray[np.int64]) -> list[tuple[int, int]]:
    return [(int(run[0]), len(run)) for run in np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)]


def _positions(runs: list[tuple[int, int]]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(0, np.int64), *(np.arange(first, first + count) for first, count in runs)])


def _words(*numbers: int) -> bytes:
    return np.array(numbers, "<u4").tobytes()

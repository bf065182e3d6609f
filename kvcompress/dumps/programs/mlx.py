"""mlx-lm's prompt caches, which are safetensors. docs/guides/local-engines.md describes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, NamedTuple

import msgspec
import numpy as np
import zstandard
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from kvcompress.core import limits
from kvcompress.core.dtypes import FLOAT_TYPES
from kvcompress.core.errors import FormatError, InputError, UnsupportedError, UsageError, prefixed
from kvcompress.core.files import PathLike
from kvcompress.core.layout import Count, LayerLayout, Layout
from kvcompress.core.progress import log
from kvcompress.dumps.files import Described, DumpFile, Order, SafetensorsFile
from kvcompress.dumps.forms import NOTE_PREFIX, RAW_NAMES, UNUSED_NOTE, engine_of, form_in, note_of, require_arranged
from kvcompress.dumps.hints import ModelShape, Target
from kvcompress.dumps.layout import TOKEN_IDS, VERSION, LayerMetadata, Metadata
from kvcompress.dumps.names import ROLES

if TYPE_CHECKING:
    import torch

    from kvcompress.core.cache import KVCache

_CLASS = re.compile(r"\w*Cache(List)?")
_FULL, _RING = ("KVCache", "ConcatenateKVCache"), "RotatingKVCache"
_DTYPES = {FLOAT_TYPES[name].safetensors_name: name for name in ("float32", "bfloat16", "float16")}
_INTEGER_SIZES = {"I32": 4, "I64": 8}
# mlx-lm gives all their layers one mask, and keeps every token.
_WITHOUT_RINGS = ("gemma2",)
_LOSSY = "kvcompress_lossy"
# Only a cache that was trimmed by many thousand tokens has more, and it goes back without its unused slots.
_MOST_UNUSED_BYTES = 2**30
_LONGEST_HEADER = 10**8


class _Entry(Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[int, int]


class _Form(Struct, frozen=True):
    header: bytes  # as the file has it, packed
    numbers: dict[str, int]  # the values of its scalar tensors


class _Layer(NamedTuple):
    runs: list[range]  # the slots of the last positions, in order
    capacity: int
    end: int
    window: int | None
    is_raw: bool

    @property
    def tokens(self) -> int:
        return sum(map(len, self.runs))

    @property
    def slots(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(run.start, run.stop) for run in self.runs])

    @property
    def unused(self) -> slice:
        return slice(self.tokens, self.capacity)


def is_prompt_cache(file: SafetensorsFile) -> bool:
    notes = file.notes
    if not _is_older(notes):
        return notes.get("2.0") == "" and bool(_CLASS.fullmatch(notes.get("1.0", "")))
    # A batch of plain layers is read as any other pairs are.
    is_batch = "0.0" in file.tensors and file.tensors["0.0"].shape[:1] > (1,)
    return not (is_batch and all(kind in _FULL for name, kind in notes.items() if name.startswith("2.")))


def _is_older(notes: Mapping[str, str]) -> bool:
    """Before mlx-lm 0.32, a layer's numbers are in the metadata, which has another order."""
    return bool(_CLASS.fullmatch(notes.get("2.0", "")))


class _Header:
    def __init__(self, text: bytes) -> None:
        try:
            parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            self.notes = msgspec.json.decode(parts.pop("__metadata__", b"{}"), type=dict[str, str])
            entries = {name: msgspec.json.decode(part, type=_Entry) for name, part in parts.items()}
        except msgspec.DecodeError as error:
            raise FormatError(f"its header is damaged ({error})") from None
        self.text, self.entries = text, dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))
        self._users, self._classes = ("1.", "2.") if _is_older(self.notes) else ("0.", "1.")

    @property
    def users_notes(self) -> dict[str, str]:
        return {name[2:]: text for name, text in self.notes.items() if name.startswith(self._users)}

    def with_users_notes(self, notes: Mapping[str, str]) -> _Header:
        if notes.items() <= self.users_notes.items():
            return self
        return _Header.of(self.notes | {self._users + name: text for name, text in notes.items()}, self.entries)

    @staticmethod
    def of(notes: Mapping[str, str], entries: Mapping[str, _Entry]) -> _Header:
        text = msgspec.json.encode({"__metadata__": notes, **entries})
        return _Header(text + b" " * (-len(text) % 8))

    @property
    def scalars(self) -> dict[str, _Entry]:
        return {name: e for name, e in self.entries.items() if not e.shape and e.dtype in _INTEGER_SIZES}

    def layers(self, numbers: Mapping[str, int]) -> list[_Layer]:
        layers: list[_Layer] = []
        while kind := self.notes.get(f"{self._classes}{len(layers)}"):
            with prefixed(f"layer {len(layers)}: ", UnsupportedError):
                layers.append(self._layer(len(layers), kind, numbers))
        known = {f"{index}.{place}" for index in range(len(layers)) for place in (0, 1)} | numbers.keys()
        if others := self.entries.keys() - known:
            raise UnsupportedError(f"the tensor {min(others)!r} is not one that mlx-lm 0.32 writes")
        if len({layer.end for layer in layers}) != 1:
            raise InputError("its layers have seen different numbers of tokens")
        return layers

    def _layer(self, index: int, kind: str, numbers: Mapping[str, int]) -> _Layer:
        if kind not in (*_FULL, _RING):
            advice = "; save it without --kv-bits" * (kind == "QuantizedKVCache")
            raise UnsupportedError(f"mlx-lm's {kind} is not read, only its KVCache and {_RING}{advice}")
        key, value = (self.entries.get(f"{index}.{place}") for place in (0, 1))
        if not (key and value and len(key.shape) == len(value.shape) == 4 and key.shape[:3] == value.shape[:3]):
            raise InputError("it holds no keys and values")
        if 0 in key.shape + value.shape:
            raise InputError("it is empty")
        if key.shape[0] != 1 or not {key.dtype, value.dtype} <= _DTYPES.keys():
            raise UnsupportedError(f"it holds a batch of {key.shape[0]} in {key.dtype}, not one sequence of floats")
        _, heads, capacity, width = key.shape
        limits.require_within(capacity, limits.POSITIONS, "slots")
        # mlx-lm keeps a latent's rotary part in another order than Transformers.
        is_latent = heads == 1 and width != value.shape[3]
        given = [numbers[name] for place in range(2, 7) if (name := f"{index}.{place}") in numbers]
        if kind != _RING:
            if len(given) > 1 or not 0 <= (end := given[0] if given else capacity) <= capacity:
                raise InputError(f"{given} is not the length of a {kind} with {capacity} slots")
            return _Layer([range(end)], capacity, end, None, is_latent)
        if _is_older(self.notes):
            older = [text for place in range(6) if (text := self.notes.get(f"0.{index}.{place}", "")).isdecimal()]
            given = [int(older[place]) for place in (-2, 0, 1, -1)] if len(older) in (4, 5) else []
        return _ring(capacity, given, is_latent)


def _ring(capacity: int, numbers: list[int], is_latent: bool) -> _Layer:
    end, keep, size, turn = numbers if len(numbers) == 4 else (0, 0, 0, 0)
    has_turned = end > capacity
    if not (0 <= keep < size < 2**31 and (keep <= turn <= capacity if has_turned else 0 <= turn == end)):
        raise InputError(f"{numbers} are not the length, kept tokens, size and index of a ring of {capacity} slots")
    runs = [range(keep), range(turn, capacity), range(keep, turn)] if has_turned else [range(end)]
    # One that keeps its first tokens is a bound on memory, and not the model's own window.
    return _Layer(runs, capacity, end, None if keep else size, is_latent or (keep > 0 and end > size))


class MlxFile(DumpFile):
    format = "mlx"

    def __init__(self, path: PathLike, stored: SafetensorsFile) -> None:
        self._stored, self._names = stored, {}
        self.tensors, self.orders = {}, {}
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int(data[:8].view("<u8")[0])
        with prefixed(f"{path}: ", UnsupportedError):
            header = _Header(data[8:start].tobytes())
            held = {name: data[start:][slice(*entry.data_offsets)] for name, entry in header.entries.items()}
            numbers = {name: int.from_bytes(held[name], "little", signed=True) for name in header.scalars}
            layers = header.layers(numbers)
        for index, layer in enumerate(layers):
            for place, role in enumerate(RAW_NAMES if layer.is_raw else ROLES):
                name, entry = f"layers.{index}.{role}", header.entries[f"{index}.{place}"]
                self.tensors[name] = Described(_DTYPES[entry.dtype], (entry.shape[1], layer.tokens, entry.shape[3]))
                self.orders[name], self._names[name] = Order(layer.slots, None), f"{index}.{place}"

        self.notes = {name: text for name, text in header.users_notes.items() if not name.startswith(NOTE_PREFIX)}
        windows = {index: LayerMetadata(window=layer.window) for index, layer in enumerate(layers)}
        self.metadata = Metadata(VERSION, end=layers[0].end, lossy=bool(self.notes.pop(_LOSSY, "")), layers=windows)
        self._ids = _listed_ids(self.notes)
        if self._ids and len(self._ids) == layers[0].end:  # or else the cache has grown since they were listed
            self.tensors[TOKEN_IDS] = Described("int64", (len(self._ids),))
        if self._ids:
            del self.notes[TOKEN_IDS]
        self.notes |= note_of(self.format, _Form(zstandard.compress(header.text), numbers))
        if _unused_bytes(header, layers) > _MOST_UNUSED_BYTES:
            log.warning("%s has over 1 GB of slots that no token uses, and goes back without them.", Path(path).name)
        else:
            self.notes |= _unused_note(header, layers, held)

    def get(self, name: str) -> torch.Tensor:
        with self.opened() as get:
            return get(name)

    @contextmanager
    def opened(self) -> Iterator[Callable[[str], torch.Tensor]]:
        import torch

        with self._stored.opened() as get:
            yield lambda name: torch.tensor(self._ids) if name == TOKEN_IDS else get(self._names[name])[0]

    @staticmethod
    def write(file: BinaryIO, cache: KVCache, target: Target) -> None:
        import torch

        from kvcompress.core.tensors import bytes_of

        model = target.model() if target.model else None
        if model:
            model.require_heads(cache.layout)
        header, numbers, unused = _as_it_came(cache, target) or _anew(cache, target, model)
        layers = header.layers(numbers)
        file.write(len(header.text).to_bytes(8, "little") + header.text)
        for name, entry in header.entries.items():
            if name in numbers:
                file.write(numbers[name].to_bytes(_INTEGER_SIZES[entry.dtype], "little", signed=True))
                continue
            index, place = map(int, name.split("."))
            values = cache.layers[index].tensors[cache.layout.layers[index].tensors[place].name]
            whole, spare = values.new_zeros(entry.shape[1:]), layers[index].unused
            whole[:, layers[index].slots] = values
            if unused and (size := whole[:, spare].nbytes):
                stale = torch.frombuffer(bytearray(unused[:size]), dtype=whole.dtype)
                whole[:, spare], unused = stale.view_as(whole[:, spare]), unused[size:]
            file.write(bytes_of(whole))


_Plan = tuple[_Header, dict[str, int], memoryview | None]


def _as_it_came(cache: KVCache, target: Target) -> _Plan | None:
    """None if the cache no longer fits that file's header."""
    layout = cache.layout
    if (form := form_in(layout, MlxFile.format, _Form)) is None:
        return None
    header = _Header(_unpacked(form.header, _LONGEST_HEADER))
    if form.numbers.keys() != header.scalars.keys() or any(abs(number) >= 2**31 for number in form.numbers.values()):
        raise FormatError("the cache's note on its mlx file is damaged")
    layers = header.layers(form.numbers)
    wanted = [
        (_DTYPES[entry.dtype], entry.shape[1], layer.tokens, entry.shape[3])
        for index, layer in enumerate(layers)
        for entry in (header.entries[f"{index}.0"], header.entries[f"{index}.1"])
    ]
    found = [(tensor.dtype, *layer.shape_of(tensor)) for layer in layout.layers.values() for tensor in layer.tensors]
    spare = _unused_bytes(header, layers)
    if found != wanted or layout.end != layers[0].end or spare > _MOST_UNUSED_BYTES:
        return None
    header, listed = header.with_users_notes(_changed_notes(layout, target)), _listed_ids(header.users_notes)
    if cache.token_ids is not None and len(listed) == cache.tokens and listed != cache.token_ids.tolist():
        header = header.with_users_notes(_ids_note(cache))
    if UNUSED_NOTE not in layout.notes:
        return header, form.numbers, None
    try:
        unused = _unpacked(msgspec.convert(layout.notes[UNUSED_NOTE], bytes), spare)
    except msgspec.ValidationError:
        unused = b""
    if len(unused) != spare:
        raise FormatError("the cache's note on its unused slots is damaged")
    return header, form.numbers, memoryview(unused)


def _anew(cache: KVCache, target: Target, model: ModelShape | None) -> _Plan:
    layout = cache.layout
    require_arranged(layout)
    notes = {"2.0": ""}
    numbers: dict[str, int] = {}
    entries: dict[str, _Entry] = {}

    def add(name: str, dtype: str, shape: tuple[int, ...], item_size: int) -> None:
        start = next(reversed(entries.values())).data_offsets[1] if entries else 0
        entries[name] = _Entry(dtype, shape, (start, start + item_size * prod(shape)))

    # Layers that share another's cache come last, and mlx-lm has none for them.
    for index in range(max((i + 1 for i, layer in layout.layers.items() if layer.parts), default=1)):
        layer = _writable_layer(layout, index, has_rings=not model or model.model_type not in _WITHOUT_RINGS)
        notes[f"1.{index}"] = _RING if layer.window else _FULL[0]
        for place, tensor in enumerate(layer.tensors):
            dtype = FLOAT_TYPES[tensor.dtype].safetensors_name
            add(f"{index}.{place}", dtype, (1, *layer.shape_of(tensor)), tensor.item_size)
        state = [layout.end, 0, layer.window, layer.tokens] if layer.window else [layout.end]
        for place, number in enumerate(state, 2):
            add(name := f"{index}.{place}", "I32", (), 4)
            numbers[name] = number
            notes |= {f"2.{len(numbers)}.0": name, f"2.{len(numbers)}.1": "scalar"}
    users = _new_notes(cache) | _changed_notes(layout, target)
    if "model" not in users:
        log.warning("The cache names no model, so `mlx_lm.generate` will not take its file; give --model.")
    return _Header.of(notes, entries).with_users_notes(users), numbers, None


def _writable_layer(layout: Layout, index: int, has_rings: bool) -> LayerLayout:
    layer = layout.layers.get(index, LayerLayout())
    layer = layer if has_rings else replace(layer, window=None)
    if layer.states or tuple(tensor.name for tensor in layer.tensors) != ROLES:
        raise UnsupportedError(f"layer {index} holds {layer.describe()}, not keys and values")
    key, value = layer.tensors
    if layer.heads == 1 and key.width != value.width:
        raise UnsupportedError(f"layer {index} holds a latent, which mlx-lm arranges otherwise")
    if not {key.dtype, value.dtype} <= {*_DTYPES.values()}:
        raise UsageError(f"mlx-lm cannot use {key.dtype}; give --cache-dtype")
    if layer.tokens < (needed := min(layer.window or layout.end, layout.end) or 1):
        raise InputError(
            f"mlx-lm needs the last {needed} tokens of layer {index}, but the cache holds {layer.tokens}"
            + "; `extract` keeps enough" * bool(layer.window)
        )
    return layer


def _new_notes(cache: KVCache) -> dict[str, str]:
    """`mlx_lm.generate` needs the model and the tokenizer's config. The ids tell a program where the cache ends."""
    layout = cache.layout
    notes = {"tokenizer_config": "{}"} | ({"model": layout.model.name} if layout.model else {})
    if engine_of(layout) == MlxFile.format:
        notes |= {name: text for name, text in layout.notes.items() if not name.startswith(NOTE_PREFIX)}
    return notes | _ids_note(cache)


def _changed_notes(layout: Layout, target: Target) -> dict[str, str]:
    return ({"model": target.model_name} if target.model_name else {}) | ({_LOSSY: "true"} if layout.lossy else {})


def _listed_ids(notes: Mapping[str, str]) -> list[int]:
    """Empty if that note is something else of the user's."""
    try:
        return msgspec.json.decode(notes.get(TOKEN_IDS, "[]"), type=list[Annotated[int, Meta(ge=0, lt=2**32)]])
    except msgspec.DecodeError:
        return []


def _ids_note(cache: KVCache) -> dict[str, str]:
    return {} if cache.token_ids is None else {TOKEN_IDS: msgspec.json.encode(cache.token_ids.tolist()).decode()}


def _pairs(header: _Header, layers: list[_Layer]) -> Iterator[tuple[str, _Entry, _Layer]]:
    """Each tensor of keys or values, in the file's order."""
    for name, entry in header.entries.items():
        if entry.shape:
            yield name, entry, layers[int(name.partition(".")[0])]


def _unused_bytes(header: _Header, layers: list[_Layer]) -> int:
    return sum(
        (layer.capacity - layer.tokens) * entry.shape[1] * entry.shape[3] * FLOAT_TYPES[_DTYPES[entry.dtype]].size
        for _, entry, layer in _pairs(header, layers)
    )


def _unused_note(header: _Header, layers: list[_Layer], held: Mapping[str, NDArray[np.uint8]]) -> dict[str, str]:
    """They are zeros, unless tokens were trimmed away."""
    parts = [
        held[name].reshape(entry.shape[1], layer.capacity, -1)[:, layer.unused].tobytes()
        for name, entry, layer in _pairs(header, layers)
    ]
    unused = b"".join(parts)
    return {UNUSED_NOTE: msgspec.to_builtins(zstandard.compress(unused))} if unused.strip(b"\0") else {}


def _unpacked(packed: bytes, most: int) -> bytes:
    try:
        if 0 <= zstandard.frame_content_size(packed) <= most:
            return zstandard.decompress(packed)
    except zstandard.ZstdError:
        pass
    raise FormatError("the cache's note on its mlx file is damaged")

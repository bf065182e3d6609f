"""How a dump's tensor names and metadata describe its layout. Needs no torch."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from kvcompress.core.dtypes import FLOAT_TYPES
from kvcompress.core.errors import InputError, prefixed
from kvcompress.core.files import PathLike
from kvcompress.core.layout import (
    Count,
    LayerLayout,
    Layout,
    ModelId,
    Size,
    StateLayout,
    TensorLayout,
    count_tokens,
    heads_and_tokens,
)
from kvcompress.core.tensor_file import parse_header, reading_back
from kvcompress.dumps.files import Described
from kvcompress.dumps.forms import without_unused

VERSION = 1
METADATA_KEY = "kvcompress"
TOKEN_IDS = "token_ids"

_TENSOR_NAME = re.compile(r"layers\.(0|[1-9][0-9]{0,4})\.(state\.)?(\w+)", re.ASCII)


class ShardPlace(NamedTuple):
    """Which of a set of dumps this is. Heads cannot tell, where ranks hold replicas."""

    number: Count
    total: Size


class LayerMetadata(msgspec.Struct, omit_defaults=True):
    first_head: Count = 0
    total_heads: Count | None = None
    window: Size | None = None


class Metadata(msgspec.Struct, omit_defaults=True):
    version: int
    model: ModelId | None = None
    start: Count = 0
    end: Count | None = None
    num_layers: Count | None = None
    lossy: bool = False
    layers: dict[Count, LayerMetadata] = {}
    shard: ShardPlace | None = None


def tensor_name(index: int, part: TensorLayout | StateLayout) -> str:
    return f"layers.{index}.{'state.' if isinstance(part, StateLayout) else ''}{part.name}"


def metadata_of(layout: Layout, place: ShardPlace | None) -> dict[str, str]:
    layers = {i: LayerMetadata(layer.first_head, layer.total_heads, layer.window) for i, layer in layout.layers.items()}
    ours = Metadata(VERSION, layout.model, layout.start, layout.end, layout.num_layers, layout.lossy, layers, place)
    with reading_back():
        text = msgspec.json.encode(ours).decode()
        msgspec.json.decode(text, type=Metadata)
        # Unlike msgspec, json takes subclasses of str, such as torch.__version__, and refuses bytes.
        return msgspec.json.decode(
            json.dumps({**without_unused(layout).notes, METADATA_KEY: text}), type=dict[str, str]
        )


def is_our_name(name: str) -> bool:
    return _TENSOR_NAME.fullmatch(name) is not None


def read_metadata(text: str | None, path: PathLike) -> Metadata | None:
    return None if text is None else parse_header(text, Metadata, VERSION, path)


def layout_of(named: Mapping[str, Described], ids: int | None, given: Metadata | None, notes: dict[str, str]) -> Layout:
    """`named` has the tensors under our own names, and `ids` counts the token ids."""
    tensors: dict[int, dict[str, Described]] = defaultdict(dict)
    states: dict[int, dict[str, Described]] = defaultdict(dict)
    for name, described in named.items():
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise InputError(f"the tensor {name!r} is not one of layers.N.key, layers.N.value and {TOKEN_IDS}")
        (states if match[2] else tensors)[int(match[1])][match[3]] = described

    metadata = given or Metadata(VERSION)
    indices = sorted(tensors.keys() | states.keys() | metadata.layers.keys())
    if given is None:
        _check_whole(tensors)
    layers = {}
    for index in indices:
        with prefixed(f"layer {index}: "):
            layers[index] = _layer_of(tensors[index], states[index], metadata.layers.get(index, LayerMetadata()))
    end = metadata.start + count_tokens(layers, ids, metadata.start, metadata.end)
    num_layers = max(indices, default=-1) + 1 if metadata.num_layers is None else metadata.num_layers
    return Layout(metadata.start, end, num_layers, layers, metadata.model, metadata.lossy, notes)


def _check_whole(tensors: dict[int, dict[str, Described]]) -> None:
    """Only metadata can say that a missing tensor is meant to be missing."""
    for index in range(max(tensors, default=0) + 1):
        for name in ("key", "value"):
            if name not in tensors.get(index, ()):
                raise InputError(f"there is no tensor named layers.{index}.{name}, or otherwise for that {name}")


def _layer_of(tensors: dict[str, Described], states: dict[str, Described], metadata: LayerMetadata) -> LayerLayout:
    for name, part in (*tensors.items(), *states.items()):
        if part.dtype not in FLOAT_TYPES:
            raise InputError(f"{name} holds {part.dtype}; use one of {', '.join(FLOAT_TYPES)}")
    if any(0 in state.shape for state in states.values()):
        raise InputError("a state is empty")
    heads, tokens = heads_and_tokens({name: list(tensor.shape) for name, tensor in tensors.items()})
    return LayerLayout(
        tokens=tokens,
        first_head=metadata.first_head,
        heads=heads,
        total_heads=heads if metadata.total_heads is None else metadata.total_heads,
        tensors=tuple(TensorLayout(n, t.dtype, t.shape[2]) for n, t in sorted(tensors.items())),
        states=tuple(StateLayout(n, t.dtype, t.shape) for n, t in sorted(states.items())),
        window=metadata.window,
    )

"""A token's row: its values in some layers, side by side, with RoPE undone.

A row runs through the layers, within a layer through its heads, and within a head through its tensors by name.
"""

from collections.abc import Mapping

import torch

from kvcompress.core.cache import KVCache, layer_like
from kvcompress.core.dtypes import torch_dtype
from kvcompress.core.layout import Layout, Rope
from kvcompress.core.rope import rotate, unrotate
from kvcompress.core.tensors import rounded_to

# By layer and tensor name. A tensor that is not listed is not rotated.
Ropes = Mapping[int, Mapping[str, Rope]]

# The first token draws most attention and fits no statistics, so it is kept apart from the transform.
SINK_TOKENS = 1


def sink_count(layout: Layout) -> int:
    return min(max(SINK_TOKENS - layout.start, 0), layout.tokens)


def rows_of(block: KVCache, ropes: Ropes) -> torch.Tensor:
    """Float32 `[tokens, width]`, on the device of the first layer. All layers must hold the same tokens."""
    layout = block.layout
    width = sum(layer.row_width for layer in layout.layers.values())
    rows = torch.empty(layout.tokens, width, dtype=torch.float32, device=next(block.parts()).device)
    for index, name, view in _views(rows, layout):
        values = block.layers[index].tensors[name].to(rows.device, torch.float32)
        rope = ropes.get(index, {}).get(name)
        view.copy_(unrotate(values, rope, layout.start) if rope else values)
    return rows


def cache_of(rows: torch.Tensor, layout: Layout, ropes: Ropes) -> KVCache:
    """The inverse of `rows_of`, rounded to the layout's dtypes."""
    tensors: dict[int, dict[str, torch.Tensor]] = {index: {} for index in layout.layers}
    dtypes = {(index, t.name): t.dtype for index, layer in layout.layers.items() for t in layer.tensors}
    for index, name, view in _views(rows, layout):
        rope = ropes.get(index, {}).get(name)
        values = rotate(view, rope, layout.start) if rope else view
        tensors[index][name] = rounded_to(values, torch_dtype(dtypes[index, name]))
    return KVCache.of(layout, {index: layer_like(layout.layers[index], named) for index, named in tensors.items()})


def columns_of(part: Layout, layout: Layout) -> tuple[range, ...]:
    """For each layer of `layout`, the columns of a row that belong to the heads of `part`."""
    columns, at = [], 0
    for index, layer in layout.layers.items():
        heads, per_head = (
            part.layers[index].head_range if index in part.layers else range(0),
            layer.row_width // layer.heads,
        )
        columns.append(range(at + heads.start * per_head, at + heads.stop * per_head))
        at += layer.row_width
    return tuple(columns)


def vector_widths(layout: Layout) -> list[int]:
    """The widths of a row's vectors, one for each layer, head and tensor."""
    return [t.width for layer in layout.layers.values() for _ in range(layer.heads) for t in layer.tensors]


def _views(rows: torch.Tensor, layout: Layout) -> list[tuple[int, str, torch.Tensor]]:
    """Each layer's tensors as `[heads, tokens, width]` views of `rows`."""
    views = []
    by_layer = rows.split([layer.row_width for layer in layout.layers.values()], 1)
    for (index, layer), columns in zip(layout.layers.items(), by_layer, strict=True):
        by_head = columns.unflatten(1, (layer.heads, layer.row_width // layer.heads)).transpose(0, 1)
        parts = by_head.split([tensor.width for tensor in layer.tensors], 2)
        views += [(index, tensor.name, part) for tensor, part in zip(layer.tensors, parts, strict=True)]
    return views

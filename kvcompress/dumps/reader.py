"""Reads one sequence of a dump, a block at a time."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from kvcompress.core.cache import KVCache, layer_like, token_ids_in
from kvcompress.core.errors import InputError, MismatchError, prefixed
from kvcompress.core.layout import Layout, ModelId
from kvcompress.dumps.hints import DumpHints
from kvcompress.dumps.index import DumpIndex
from kvcompress.dumps.layout import tensor_name
from kvcompress.dumps.names import MASK_NAME
from kvcompress.dumps.token_ids import ids_of_row, supplied_ids


class Dump:
    """A dump on disk, or one row of its batch, as a `CacheSource`."""

    def __init__(self, index: DumpIndex, hints: DumpHints, row: int = 0) -> None:
        self.index, self.row, self.path, self.place = index, row, index.path, index.place
        with prefixed(f"{self.path}: "):
            if not 0 <= row < index.rows:
                raise InputError(f"there is no row {row} in a batch of {index.rows}")
            self.layout = with_identity(index.layout, hints.identity)
            own = ids_of_row(index.file.get(index.ids_name), row, index.rows) if index.ids_name else None
            given = hints.token_ids
            if given is not None and index.file.takes_longer_ids:
                given = given[..., : self.layout.tokens]
            self.token_ids = supplied_ids(own, given, self.layout.tokens, row, index.rows)
            if index.has_mask and not ids_of_row(index.file.get(MASK_NAME).long(), row, index.rows).all():
                raise InputError(
                    f"its {MASK_NAME} says that row {row} is padded, so its positions are unknown; "
                    "take the row with kvcompress.from_transformers"
                )

    def read(self, part: Layout) -> KVCache:
        with self.index.file.opened() as get:
            layers = {}
            for index, layer in part.layers.items():
                where = self.layout.locate(index, layer.head_range, part.positions(index))
                layers[index] = layer_like(
                    layer,
                    {t.name: self._copy(get, tensor_name(index, t), where) for t in layer.tensors},
                    {s.name: self._copy(get, tensor_name(index, s), ()) for s in layer.states},
                )
        return KVCache.of(part, layers, token_ids_in(self, part))

    def _copy(self, get: Callable[[str], torch.Tensor], name: str, where: tuple[slice, ...]) -> torch.Tensor:
        view, row = self.index.views[name], (self.row,) if "batch" in self.index.axes else ()
        found = get(view.name).permute(view.order)[(*view.at, *row)]
        if (order := self.index.file.orders.get(name)) is None:
            return found[where].clone(memory_format=torch.contiguous_format)
        found = found[where[0], order.slots[where[1]]]
        return (found if order.channels is None else found[..., order.channels]).contiguous()


def with_identity(layout: Layout, identity: ModelId | None) -> Layout:
    """Supplies a missing model, and never replaces one."""
    if identity and layout.model and identity.digest != layout.model.digest:
        raise MismatchError(f"it is from {layout.model}, not from the model that --model-id names")
    return replace(layout, model=layout.model or identity)

"""Where each of a cache's tensors lies in a dump of any form. Needs no torch, unless the file is torch's."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from kvcompress.core.errors import InputError, prefixed
from kvcompress.core.files import PathLike
from kvcompress.dumps.axes import Shape, find_axes
from kvcompress.dumps.files import Described
from kvcompress.dumps.formats import open_dump_file
from kvcompress.dumps.hints import AXES, Axes, DumpHints
from kvcompress.dumps.layout import METADATA_KEY, is_our_name, layout_of, read_metadata
from kvcompress.dumps.names import ID_NAMES, MASK_NAME, ROLES, slot_of

# A tensor with no tokens takes no bytes, however many layers and rows it declares.
_LONGEST_STACK = 4096


class View(NamedTuple):
    """The file's tensor `name`, permuted to `order` and indexed by `at`, is `[heads, tokens, dim]` or a batch of it."""

    name: str
    order: tuple[int, ...]
    at: tuple[int, ...] = ()


class DumpIndex:
    """`views` is by our own names. `layout` is that of each row of a batch. `ranks` files like this make one cache."""

    def __init__(self, path: PathLike, hints: DumpHints, ranks: int = 1) -> None:
        self.path, self.file = path, open_dump_file(path, hints)
        notes, tensors = dict(self.file.notes), dict(self.file.tensors)
        ours = notes.pop(METADATA_KEY, None)
        metadata = self.file.metadata or read_metadata(ours, path)
        self.place = metadata.shard if metadata else None
        self.ids_name = next((name for name in ID_NAMES if name in tensors), None)
        self.has_mask = tensors.pop(MASK_NAME, None) is not None
        ids = tensors.pop(self.ids_name).shape if self.ids_name else None
        if ids is None and hints.token_ids is not None and not self.file.takes_longer_ids:
            ids = tuple(hints.token_ids.shape)
        self.rows = 1
        self.axes: Axes = AXES[3:]
        with prefixed(f"{path}: "):
            first = tensors.get("layers.0.key")
            if metadata or (first and len(first.shape) == 3 and hints.axes in (None, self.axes)):
                self.views = {name: View(name, tuple(range(len(found.shape)))) for name, found in tensors.items()}
                if self.file.batch:
                    self.rows, self.axes = self.file.batch, AXES[2:]
                    tensors = {name: found._replace(shape=found.shape[1:]) for name, found in tensors.items()}
            else:
                tensors = self._translate(tensors, ids, hints, ranks)
            self.layout = layout_of(tensors, None if ids is None else (ids or [1])[-1], metadata, notes)

    def _translate(
        self, tensors: Mapping[str, Described], ids: Shape | None, hints: DumpHints, ranks: int
    ) -> dict[str, Described]:
        """The tensors as a dump of ours would have them."""
        if not (slots := {name: slot_of(name) for name in tensors}):
            raise InputError("it holds no keys and values")
        kinds = {
            (slot.layer is None, slot.role is None, len(tensors[name].shape)): name for name, slot in slots.items()
        }
        if len(kinds) > 1:
            listed = " and ".join(f"{name!r} is {list(tensors[name].shape)}" for name in list(kinds.values())[:2])
            raise InputError(f"its tensors are not of one form: {listed}")
        stacked = tuple(axis for axis, is_stacked in zip(AXES[:2], next(iter(kinds)), strict=False) if is_stacked)
        self.axes = find_axes([found.shape for found in tensors.values()], stacked, ids, hints, ranks)
        order = tuple(self.axes.index(axis) for axis in AXES if axis in self.axes)

        self.views, ours, rows = {}, {}, set()
        for name, slot in slots.items():
            sizes = {"layers": 1, "batch": 1} | dict(zip(self.axes, tensors[name].shape, strict=True))
            if not (0 < sizes["layers"] <= _LONGEST_STACK and 0 < sizes["batch"] <= _LONGEST_STACK):
                raise InputError(f"it declares {sizes['layers']} layers in a tensor, and a batch of {sizes['batch']}")
            rows.add(sizes["batch"])
            for at in product(*(range(sizes[axis]) for axis in stacked)):
                layer, role = at[0] if slot.layer is None else slot.layer, slot.role or ROLES[at[-1]]
                if not is_our_name(our_name := f"layers.{layer}.{role}"):
                    raise InputError(f"no model has the layer that {name!r} names")
                if our_name in ours:
                    raise InputError(f"{self.views[our_name].name!r} and {name!r} are both layer {layer}'s {role}")
                self.views[our_name] = View(name, order, at)
                ours[our_name] = Described(tensors[name].dtype, (sizes["heads"], sizes["tokens"], sizes["dim"]))
        if len(rows) > 1:
            raise InputError(f"its tensors differ in the size of their batch: {sorted(rows)}")
        self.rows = rows.pop()
        return ours

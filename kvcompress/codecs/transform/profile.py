"""The profile: all that the transform codec knows about one model."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs.entropy import MAX_SYMBOLS, TOTAL_FREQUENCY, Buffer, EntropyCoder
from kvcompress.codecs.transform.basis import RUN, precise_count
from kvcompress.codecs.transform.matrices import Columns, Matrices
from kvcompress.codecs.transform.profile_file import FileTensors, file_contents
from kvcompress.codecs.transform.profile_info import (
    CREATED_KEY,
    ID_KEY,
    INFO_KEY,
    ProfileHeader,
    ProfileInfo,
    content_id,
    read_profile_header,
)
from kvcompress.codecs.transform.rows import Ropes, columns_of
from kvcompress.codecs.transform.tables import TABLES
from kvcompress.core.errors import DamagedProfileError, FormatError, MismatchError
from kvcompress.core.files import PathLike, whole_output
from kvcompress.core.layout import Layout, span
from kvcompress.core.tensors import bytes_of, is_finite

_LARGEST_IN_MEMORY = 2**28
_MOST_RAW_BITS = 15


class Profile:
    """Named by a hash of its contents. docs/format.md lists its tensors."""

    def __init__(self, header: ProfileHeader, tensors: Mapping[str, torch.Tensor]) -> None:
        self.header, self.tensors = header, tensors
        self.id, self.info = header.id, header.info
        self.shape = self.info.shape.unpack()
        self._check_structure()
        self.groups = [tuple(group) for group in self.info.groups]
        self.group_shapes = [self.shape.select(layers=group) for group in self.groups]
        self.ropes: Ropes = {
            index: {name: self.info.ropes[number] for name, number in named.items()}
            for index, named in self.info.rotated.items()
        }
        self.matrices = Matrices(self.groups, tensors)
        self._spreads = [tensors[f"groups.{number}.spreads"].numpy().copy() for number in range(len(self.groups))]
        self._frame_groups: dict[object, int] = {}

    @classmethod
    def create(cls, info: ProfileInfo, tensors: Mapping[str, torch.Tensor]) -> Self:
        text = msgspec.json.encode(info).decode()
        return cls(ProfileHeader(_content_id(text, tensors), datetime.now(UTC).isoformat(), info, text), dict(tensors))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        header = read_profile_header(path)
        try:
            lazy = FileTensors(path)
            tensors = lazy if lazy.nbytes > _LARGEST_IN_MEMORY else dict(lazy)
            if _content_id(header.info_json, tensors) != header.id:
                raise FormatError("its contents do not match its id")
            return cls(header, tensors)
        except (FormatError, DamagedProfileError) as error:
            raise FormatError(f"the profile {path} is damaged: {error}") from None

    @classmethod
    def from_bytes(cls, parts: Iterable[Buffer]) -> Self:
        """From the contents of its file, in order. The safetensors library reads metadata only from a file."""
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "received")).open("wb") as file:
                file.writelines(parts)
            return cls.load(path)

    def contents(self) -> tuple[int, Iterator[Buffer]]:
        """The size of its file, and the file's bytes, a tensor at a time."""
        metadata = {INFO_KEY: self.header.info_json, ID_KEY: self.id, CREATED_KEY: self.header.created}
        return file_contents(self.tensors, metadata)

    def to_bytes(self) -> bytes:
        """The contents of its file."""
        return b"".join(self.contents()[1])

    def save(self, path: PathLike) -> None:
        with whole_output(path) as staged, staged.open("wb") as file:
            file.writelines(self.contents()[1])

    @property
    def path(self) -> Path | None:
        """The file that it still reads from, if it is too large to keep in memory."""
        return self.tensors.path if isinstance(self.tensors, FileTensors) else None

    @property
    def is_damaged(self) -> bool:
        """Whether it has raised `DamagedProfileError`."""
        return isinstance(self.tensors, FileTensors) and self.tensors.is_damaged

    @property
    def nbytes(self) -> int:
        held = self.tensors
        return held.nbytes if isinstance(held, FileTensors) else sum(tensor.nbytes for tensor in held.values())

    def __repr__(self) -> str:
        return f"Profile({self.id}, for {self.info.model or 'an unknown model'})"

    @cached_property
    def coder(self) -> EntropyCoder:
        return EntropyCoder(self.tensors["tables.frequencies"].numpy(), self.tensors["tables.raw_bits"].numpy())

    def spreads(self, group: int) -> NDArray[np.int16]:
        """`[components]` log-scale indices of the coefficients' standard deviations, largest first."""
        return self._spreads[group]

    def edge_slope(self, group: int) -> float:
        """What a token's nearness to the cache's edges counts for in its importance."""
        return float(self.tensors[f"groups.{group}.edge_slope"]) if self.info.version > 1 else 0.0

    def group_of(self, frame: Layout) -> int:
        """The number of the one group that a frame holds."""
        key = frame.kind, frame.num_layers, frame.model
        if key not in self._frame_groups:
            groups = self.groups_in(frame)
            if len(groups) != 1:
                raise FormatError("it does not hold exactly one of its profile's groups")
            self._frame_groups[key] = groups[0]
        return self._frame_groups[key]

    def columns(self, part: Layout) -> Iterator[tuple[int, Columns]]:
        """Each group that has any of these layers and heads, and their columns of its rows."""
        for number, whole in enumerate(self.group_shapes):
            ours = whole.shared_with(part)
            if ours.layers:
                yield number, columns_of(ours, whole)

    def groups_in(self, layout: Layout) -> list[int]:
        """The numbers of the groups that make up a cache. Raises unless this profile can code all of it."""
        model = self.info.model
        if model and layout.model and model.digest != layout.model.digest:
            raise MismatchError(f"the cache is from {layout.model}, but profile {self.id} is for {model}")
        held = {index: layer for index, layer in layout.layers.items() if layer.tensors}
        problem = f"profile {self.id} (for {model or 'an unknown model'}) does not fit the cache's shape: "
        if layout.num_layers != self.shape.num_layers:
            raise MismatchError(f"{problem}it has {layout.num_layers} layers, not {self.shape.num_layers}")
        for index, layer in held.items():
            found = msgspec.structs.replace(layer, states=()).describe()
            wanted = self.shape.layers[index].describe() if index in self.shape.layers else "nothing"
            if found != wanted:
                raise MismatchError(f"{problem}layer {index} holds {found}, not {wanted}")
        numbers = [number for number, group in enumerate(self.groups) if not held.keys().isdisjoint(group)]
        for group in (self.groups[number] for number in numbers):
            if len({held[index].tokens if index in held else None for index in group}) > 1:
                raise MismatchError(f"{problem}layers {span(group)} are coded together and must hold the same tokens")
        return numbers

    def _check_structure(self) -> None:
        info, layers = self.info, self.shape.layers
        if info.version < 1:
            raise FormatError("its version is impossible")
        if sorted(index for group in info.groups for index in group) != list(layers):
            raise FormatError("its groups do not match its layers")
        if not all(group and group == sorted(group) for group in info.groups):
            raise FormatError("a group is empty or out of order")
        for index, named in info.rotated.items():
            widths = {tensor.name: tensor.width for tensor in layers[index].tensors} if index in layers else {}
            for name, number in named.items():
                if number >= len(info.ropes) or info.ropes[number].end > widths.get(name, -1):
                    raise FormatError(f"its RoPE does not fit layer {index}")

        expected: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            "tables.frequencies": (torch.int32, (TABLES, MAX_SYMBOLS)),
            "tables.raw_bits": (torch.uint8, (TABLES,)),
        }
        for index, layer in layers.items():
            block = layer.row_width if info.version == 1 else layer.row_width // layer.heads
            expected[f"layers.{index}.axes"] = (torch.float16, (layer.row_width, block))
            for name in ("mean", "scales"):
                expected[f"layers.{index}.{name}"] = (torch.float32, (layer.row_width,))
        for number, group in enumerate(info.groups):
            width = sum(layers[index].row_width for index in group)
            expected |= {f"groups.{number}.{name}": kind for name, kind in self._group_kinds(number, width).items()}
        for name, (dtype, shape) in expected.items():
            tensor = self.tensors.get(name)
            if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
                raise FormatError(f"its tensor {name} is missing, or has another type or shape")
            if (dtype.is_floating_point and not is_finite(tensor)) or (name.endswith("scales") and (tensor <= 0).any()):
                raise FormatError(f"its tensor {name} holds impossible values")
        frequencies, raw_bits = self.tensors["tables.frequencies"], self.tensors["tables.raw_bits"]
        has_gaps = (frequencies[:, :2] <= 0).any() or ((frequencies[:, :-1] <= 0) & (frequencies[:, 1:] != 0)).any()
        is_whole = (frequencies >= 0).all() and (frequencies.sum(1) == TOTAL_FREQUENCY).all()
        if has_gaps or not is_whole or (raw_bits > _MOST_RAW_BITS).any():
            raise FormatError("its tables are invalid")

    def _group_kinds(self, number: int, width: int) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        kinds: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {"spreads": (torch.int16, (width,))}
        if self.info.version == 1:
            return kinds | {"basis": (torch.float16, (width, width)), "importance": (torch.float32, (width,))}
        importance = self.tensors.get(f"groups.{number}.importance")
        precise = precise_count(width)
        stored = min(max(0 if importance is None else importance.numel(), precise), width)
        if stored > precise or f"groups.{number}.rough_basis" in self.tensors:
            kinds["rough_basis"] = torch.int8, (stored - precise, width)
            kinds["rough_scales"] = torch.float16, (stored - precise, -(-width // RUN))
        return kinds | {
            "importance": (torch.float32, (stored,)),
            "basis": (torch.float16, (precise, width)),
            "edge_slope": (torch.float32, (1,)),
        }


def _content_id(info_json: str, tensors: Mapping[str, torch.Tensor]) -> str:
    return content_id(info_json, tensors, lambda name: [bytes_of(tensors[name])])

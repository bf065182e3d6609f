"""The profile: all that the transform codec knows about one model."""

import tempfile
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save

from kvcompress.codecs.entropy import MAX_SYMBOLS, TOTAL_FREQUENCY, Buffer, EntropyCoder
from kvcompress.codecs.transform.matrices import Matrices
from kvcompress.codecs.transform.profile_file import FileTensors
from kvcompress.codecs.transform.profile_info import (
    CREATED_KEY,
    ID_KEY,
    INFO_KEY,
    ProfileHeader,
    ProfileInfo,
    content_id,
    read_profile_header,
)
from kvcompress.codecs.transform.rows import Ropes
from kvcompress.codecs.transform.tables import TABLES
from kvcompress.core.errors import FormatError, MismatchError
from kvcompress.core.files import PathLike, whole_output
from kvcompress.core.layout import Layout, span
from kvcompress.core.tensors import bytes_of, is_finite

_LARGEST_IN_MEMORY = 2**28


class Profile:
    """Named by a hash of its contents. docs/format.md lists its tensors."""

    def __init__(self, header: ProfileHeader, tensors: Mapping[str, torch.Tensor]) -> None:
        self.header, self.tensors = header, tensors
        self.id, self.info = header.id, header.info
        self.shape = self.info.shape.unpack()
        self._check_structure()
        self.groups = [tuple(group) for group in self.info.groups]
        self.ropes: Ropes = {
            index: {name: self.info.ropes[number] for name, number in named.items()}
            for index, named in self.info.rotated.items()
        }
        self.matrices = Matrices(self.groups, tensors)

    @classmethod
    def create(cls, info: ProfileInfo, tensors: Mapping[str, torch.Tensor]) -> Self:
        text = msgspec.json.encode(info).decode()
        return cls(ProfileHeader(_content_id(text, tensors), datetime.now(UTC).isoformat(), info, text), dict(tensors))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        header = read_profile_header(path)
        lazy = FileTensors(path)
        tensors = lazy if lazy.nbytes > _LARGEST_IN_MEMORY else dict(lazy)
        try:
            if _content_id(header.info_json, tensors) != header.id:
                raise FormatError("its contents do not match its id")
            return cls(header, tensors)
        except FormatError as error:
            raise FormatError(f"the profile {path} is damaged: {error}") from None

    @classmethod
    def from_bytes(cls, parts: Iterable[Buffer]) -> Self:
        """From the contents of its file, in order. The safetensors library reads metadata only from a file."""
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "received")).open("wb") as file:
                file.writelines(parts)
            return cls.load(path)

    def to_bytes(self) -> bytes:
        """The contents of its file."""
        return save(
            dict(self.tensors), {INFO_KEY: self.header.info_json, ID_KEY: self.id, CREATED_KEY: self.header.created}
        )

    def save(self, path: PathLike) -> None:
        with whole_output(path) as staged:
            staged.write_bytes(self.to_bytes())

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
        return self.tensors[f"groups.{group}.spreads"].numpy()

    def importance(self, group: int) -> NDArray[np.float32]:
        """`[components]`: times a token's coefficients, the logarithm of how much its errors matter."""
        return self.tensors[f"groups.{group}.importance"].numpy()

    def decoding_bytes(self, part: Layout) -> int:
        """The size of the matrices that stay on a GPU that decodes these layers and heads."""
        columns = (
            sum(part.layers[index].row_width for index in group if index in part.layers) for group in self.groups
        )
        return sum(4 * count * len(self.spreads(number)) for number, count in enumerate(columns))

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
        if sorted(index for group in info.groups for index in group) != list(layers):
            raise FormatError("its groups do not match its layers")
        if not all(group and group == sorted(group) for group in info.groups):
            raise FormatError("a group is empty or out of order")
        for index, named in info.rotated.items():
            widths = {tensor.name: tensor.width for tensor in layers[index].tensors} if index in layers else {}
            for name, number in named.items():
                if number >= len(info.ropes) or info.ropes[number].end > widths.get(name, -1):
                    raise FormatError(f"its RoPE does not fit layer {index}")

        expected = {
            "tables.frequencies": (torch.int32, (TABLES, MAX_SYMBOLS)),
            "tables.raw_bits": (torch.uint8, (TABLES,)),
        }
        for index, layer in layers.items():
            expected[f"layers.{index}.axes"] = (torch.float16, (layer.row_width, layer.row_width))
            for name in ("mean", "scales"):
                expected[f"layers.{index}.{name}"] = (torch.float32, (layer.row_width,))
        for number, group in enumerate(info.groups):
            width = sum(layers[index].row_width for index in group)
            expected[f"groups.{number}.basis"] = (torch.float16, (width, width))
            expected[f"groups.{number}.importance"] = (torch.float32, (width,))
            expected[f"groups.{number}.spreads"] = (torch.int16, (width,))
        for name, (dtype, shape) in expected.items():
            tensor = self.tensors.get(name)
            if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
                raise FormatError(f"its tensor {name} is missing, or has another type or shape")
            if (dtype.is_floating_point and not is_finite(tensor)) or (name.endswith("scales") and (tensor <= 0).any()):
                raise FormatError(f"its tensor {name} holds impossible values")
        if (self.tensors["tables.frequencies"].sum(1) != TOTAL_FREQUENCY).any():
            raise FormatError("its tables are invalid")


def _content_id(info_json: str, tensors: Mapping[str, torch.Tensor]) -> str:
    return content_id(info_json, tensors, lambda name: [bytes_of(tensors[name])])

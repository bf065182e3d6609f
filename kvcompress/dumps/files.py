"""What every kind of dump is read and written through. Needs no torch until values are read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from kvcompress.core.dtypes import FLOAT_TYPES
from kvcompress.core.files import PathLike
from kvcompress.core.tensor_file import open_tensors

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    from kvcompress.core.cache import KVCache
    from kvcompress.dumps.hints import Target
    from kvcompress.dumps.layout import Metadata

_DTYPES = {info.safetensors_name: name for name, info in FLOAT_TYPES.items()}


class Described(NamedTuple):
    """`dtype` is our name for it, if it has one, and otherwise the file's."""

    dtype: str
    shape: tuple[int, ...]


class Order(NamedTuple):
    """Where a `[heads, slots, channels]` tensor has each of its positions, and each of Transformers' channels."""

    slots: NDArray[np.int64]
    channels: NDArray[np.int64] | None


class DumpFile(ABC):
    """Tensors by name. Opening one checks that it can hold what it declares.

    A file that knows what they are gives `metadata`, and then they have our names and axes, behind any `batch` axis.
    """

    format: str
    tensors: dict[str, Described]
    notes: dict[str, str]
    metadata: Metadata | None = None
    batch: int | None = None
    orders: Mapping[str, Order] = MappingProxyType({})
    takes_longer_ids = False  # it holds a prompt's beginning, and a user has the whole prompt's ids

    @abstractmethod
    def get(self, name: str) -> torch.Tensor:
        """May be the file's own memory, so it must be copied before it is kept or changed."""

    @contextmanager
    def opened(self) -> Iterator[Callable[[str], torch.Tensor]]:
        """`get`, for several tensors."""
        yield self.get

    def verify(self) -> bool:
        """Raises if a checksum does not match. Returns whether there are any."""
        return False

    @staticmethod
    def write(file: BinaryIO, cache: KVCache, target: Target) -> None:
        """For the formats in `formats.WRITTEN`."""
        raise TypeError("this format is only read")


class SafetensorsFile(DumpFile):
    format = "safetensors"

    def __init__(self, path: PathLike) -> None:
        self._path = path
        with open_tensors(path, "cache dump") as file:
            names, self.notes = file.keys(), dict(file.metadata() or {})
            kinds = {name: ((found := file.get_slice(name)).get_dtype(), found.get_shape()) for name in names}
        self.tensors = {name: Described(_DTYPES.get(kind, kind), tuple(shape)) for name, (kind, shape) in kinds.items()}

    def get(self, name: str) -> torch.Tensor:
        with self.opened() as get:
            return get(name)

    @contextmanager
    def opened(self) -> Iterator[Callable[[str], torch.Tensor]]:
        # Mapped anew each time, so that pages already read do not stay in the process.
        with open_tensors(self._path, "cache dump", "pt") as file:
            yield file.get_tensor

"""The kinds of file that dumps come in, each as tensors by name. Needs no torch until values are read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from kvcompress.core.dtypes import FLOAT_TYPES
from kvcompress.core.files import PathLike
from kvcompress.core.tensor_file import open_tensors

if TYPE_CHECKING:
    import torch

_DTYPES = {info.safetensors_name: name for name, info in FLOAT_TYPES.items()}


class Described(NamedTuple):
    """`dtype` is our name for it, if it has one, and otherwise the file's."""

    dtype: str
    shape: tuple[int, ...]


class DumpFile(ABC):
    """Opening one checks that it can hold what it declares, and reads no values."""

    format: str
    tensors: dict[str, Described]
    notes: dict[str, str]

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

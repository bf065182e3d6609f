"""Dumps that NumPy saved. Nothing is unpickled."""

from __future__ import annotations

from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from kvcompress.core.errors import FormatError, InputError
from kvcompress.core.files import PathLike
from kvcompress.dumps.archives import open_archive, verify_archive
from kvcompress.dumps.files import Described, DumpFile

if TYPE_CHECKING:
    import torch


class NpyFile(DumpFile):
    """Its one tensor has no name."""

    format = "npy"

    def __init__(self, path: PathLike) -> None:
        self._path, self.notes = path, {}
        with Path(path).open("rb") as file:
            dtype, shape = _read_header(file, Path(path).stat().st_size, str(path))
        self.tensors = {"": Described(dtype.name, shape)}

    def get(self, name: str) -> torch.Tensor:
        return _as_tensor(np.load(self._path, mmap_mode="c", allow_pickle=False))


class NpzFile(DumpFile):
    """An array stays in memory once it is read, since a packed one can only be read from its beginning."""

    format = "npz"

    def __init__(self, path: PathLike) -> None:
        self._path, self.tensors, self.notes = path, {}, {}
        self._read: dict[str, torch.Tensor] = {}
        with open_archive(path) as archive:
            for member in archive.infolist():
                if (name := member.filename.removesuffix(".npy")) == member.filename:
                    raise FormatError(f"{path} is a zip archive with {name} in it, not a dump; unpack it first")
                with archive.open(member) as file:
                    dtype, shape = _read_header(file, member.file_size, f"{name} in {path}")
                    if not shape and dtype.kind in "Uiub":
                        file.seek(0)
                        self.notes[name] = str(npy.read_array(file, allow_pickle=False))
                    else:
                        self.tensors[name] = Described(dtype.name, shape)

    def get(self, name: str) -> torch.Tensor:
        if name not in self._read:
            with open_archive(self._path) as archive, archive.open(f"{name}.npy") as file:
                try:
                    array = npy.read_array(file, allow_pickle=False)
                except ValueError as error:
                    raise FormatError(f"{name} in {self._path} is damaged or cut short ({error})") from None
            self._read[name] = _as_tensor(array)
        return self._read[name]

    def verify(self) -> bool:
        return verify_archive(self._path)


def _read_header(file: IO[bytes], size: int, what: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise FormatError(f"{what} is damaged or cut short ({str(error).splitlines()[0]})") from None
    if dtype.hasobject:
        raise InputError(
            f"{what} holds Python objects, and loading those can run code; save each tensor as an array of its own, "
            "as in np.savez(path, k_0=key, v_0=value)"
        )
    if dtype.kind == "V":
        raise InputError(f"{what} holds raw bytes, as NumPy saves bfloat16; save it as float32, or with safetensors")
    declared, held = prod(shape) * dtype.itemsize, size - file.tell()
    if declared != held or min(shape, default=0) < 0:
        raise FormatError(f"{what} declares {declared:,} bytes, as {dtype.name} {list(shape)}, but holds {held:,}")
    return dtype, shape


def _as_tensor(array: NDArray[Any]) -> torch.Tensor:
    import torch

    if array.dtype.kind not in "fiub":
        raise InputError(f"an array holds {array.dtype.name}, not numbers")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))

"""A large profile's tensors, left in their file until they are needed, so that a rank holds only its own matrices."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import xxhash

from kvcompress.core.errors import ProfileError
from kvcompress.core.files import PathLike
from kvcompress.core.tensor_file import open_tensors, tensor_extents
from kvcompress.core.tensors import bytes_of

_KEPT_BYTES = 2**20


class FileTensors(Mapping[str, torch.Tensor]):
    """The file stays open, so it may be moved or replaced. A tensor that differs from its first reading is an error."""

    def __init__(self, path: PathLike) -> None:
        self._path, self._file, self._lock = path, Path(path).open("rb"), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with open_tensors(path, "profile", "pt") as mapped:
            names = mapped.keys()
            self._kinds = {name: mapped.get_tensor(name).to("meta") for name in names}
        self._extents = tensor_extents(self._file)
        self._hashes: dict[str, int] = {}
        self._small: dict[str, torch.Tensor] = {}
        self.nbytes = sum(kind.nbytes for kind in self._kinds.values())

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self._small:
            return self._small[name]
        tensor = torch.empty_like(self._kinds[name], device="cpu")
        with self._lock:
            self._file.seek(self._extents[name].start)
            size = self._file.readinto(bytes_of(tensor))
        digest = xxhash.xxh3_64_intdigest(bytes_of(tensor))
        if size != tensor.nbytes or self._hashes.setdefault(name, digest) != digest:
            raise ProfileError(f"the profile {self._path} was overwritten while it was in use")
        if tensor.nbytes <= _KEPT_BYTES:
            self._small[name] = tensor
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)

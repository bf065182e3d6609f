"""What a calibration has done so far, on disk, so that the same command goes on after being killed."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

from kvcompress.codecs.transform.profile_file import FileTensors, file_contents
from kvcompress.core.errors import DamagedProfileError, FormatError
from kvcompress.core.files import whole_output
from kvcompress.core.progress import log
from kvcompress.core.tensors import bytes_of

Tensors = dict[str, torch.Tensor]
# Collective: the least of the ranks' numbers.
Least = Callable[[int], int]

# A calibration that is over sooner writes nothing.
_LEAST_INTERVAL = 60.0
# The sums take gigabytes, so writing them waits this many times as long as it last took.
_WORK_PER_WRITE = 20
_SUMS, _CHECKSUM = "sums-", "checksum"


class Checkpoint:
    """One rank's. Without a folder it keeps nothing. A file that cannot be written or read only costs its work."""

    def __init__(self, folder: Path | None = None, least: Least = lambda number: number) -> None:
        self._folder, self._least = folder, least
        self._due = time.monotonic() + _LEAST_INTERVAL
        self._is_long = self._has_warned = False

    def last_sums(self) -> tuple[int, Tensors | None]:
        """Collective. The most samples that every rank has the sums of, and those."""
        samples = self._least(max(self._kept_sums(), default=0))
        sums = self._read(f"{_SUMS}{samples}", together=True)
        self._is_long = sums is not None
        return samples if sums else 0, sums

    def note_sums(self, samples: int, sums: Callable[[], Tensors], is_last: bool) -> None:
        """Collective. Keeps them now and then."""
        started = time.monotonic()
        if not self._least(started >= self._due or (is_last and self._is_long)):
            return
        self._is_long = True
        # Older ones stay until every rank has these.
        if self._least(self._write(f"{_SUMS}{samples}", sums())):
            for number, path in self._kept_sums().items():
                if number != samples:
                    path.unlink(missing_ok=True)
        now = time.monotonic()
        self._due = now + max(_LEAST_INTERVAL, _WORK_PER_WRITE * (now - started))

    def once(self, name: str, make: Callable[[], Tensors], together: bool = True) -> Tensors:
        """What `make` gave before, or gives now. `together` says that all ranks call this, and run `make` or not."""
        found = self._read(name, together)
        if found is None:
            found = make()
            if self._is_long or time.monotonic() >= self._due:
                self._write(name, found)
        return found

    def clear(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _kept_sums(self) -> dict[int, Path]:
        paths = self._folder.glob(f"{_SUMS}*") if self._folder else ()
        return {int(number): path for path in paths if (number := path.name.removeprefix(_SUMS)).isdecimal()}

    def _read(self, name: str, together: bool) -> Tensors | None:
        found = None
        if self._folder and (path := self._folder / name).exists():
            try:
                tensors = dict(FileTensors(path))
                if not tensors.pop(_CHECKSUM, torch.zeros(0).byte()).equal(_checksum(tensors)):
                    raise FormatError("it does not match its checksum")
                stored = ((key.rpartition("@"), tensor) for key, tensor in tensors.items())
                found = {key: tensor.to(device) for (key, _, device), tensor in stored}
            except (DamagedProfileError, FormatError, OSError) as error:
                log.warning("The checkpoint %s cannot be read, so its work is done again: %s", path, error)
        return found if not together or self._least(found is not None) else None

    def _write(self, name: str, tensors: Tensors) -> bool:
        if self._folder is None:
            return False
        named = {f"{key}@{tensor.device}": tensor for key, tensor in tensors.items()}
        _, pieces = file_contents(named | {_CHECKSUM: _checksum(named)}, {})
        try:
            with whole_output(self._folder / name) as staged, staged.open("wb") as file:
                file.writelines(pieces)
        except OSError as error:
            if not self._has_warned:
                log.warning("Calibration goes on, but cannot write checkpoints to %s: %s", self._folder, error.strerror)
            self._has_warned = True
            return False
        return True


def _checksum(tensors: Tensors) -> torch.Tensor:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(bytes_of(tensors[name].cpu()))
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)

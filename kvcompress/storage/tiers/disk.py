"""`file://`: a file for each entry, in a folder that several processes may share.

Readers take no lock, and need only the files. Writers take turns. They record a file before making it and remove it
before forgetting it, so a writer that is killed leaves nothing uncounted.
"""

import errno
import io
import os
import sqlite3
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import filelock

from kvcompress.core.memory import Value, read_value
from kvcompress.core.progress import log
from kvcompress.core.quantities import parse_size
from kvcompress.storage.tier import KEY, Item, Tier, Write, admissible
from kvcompress.storage.tiers.disk_index import DiskIndex, is_damage
from kvcompress.storage.urls import TierUrl, parse_flag

Result = TypeVar("Result")

_DEFAULT_SIZE = 20 * 10**9
# Writing is done in the background, and a turn may follow those of several other writers.
_TIMEOUTS_PER_TURN = 10


class DiskTier(Tier):
    def __init__(self, url: TierUrl, timeout: float) -> None:
        url.forbid_address()
        if not url.path:
            raise url.error("it needs a folder, as in file:///var/kv")
        try:
            if b"\0" in os.fsencode(url.path):
                raise ValueError("it has a NUL character")
            self._root = Path(url.path).expanduser().absolute()
        except (ValueError, RuntimeError) as error:  # the second is for an unknown user's home
            raise url.error(f"that cannot be a folder's name: {error}") from None
        if not next(path for path in (self._root, *self._root.parents) if os.path.exists(path)).is_dir():  # noqa: PTH110
            raise url.error("a file stands where its folder should be")
        self._capacity, self._timeout = url.take("size", parse_size), timeout
        self._folder = self._root / "kvcompress"
        self._index, self._incoming = self._folder / "index.sqlite", self._folder / "incoming"
        self._bound = self._folder / "size"  # a copy that outlives a damaged index
        shared = url.take("shared", parse_flag)
        if shared is None:  # as the folder already is
            shared = os.access(self._folder, os.F_OK) and bool(self._folder.stat().st_mode & stat.S_IWGRP)
        self._file_mode, self._folder_mode = (0o660, 0o2770) if shared else (0o600, 0o700)
        self._lock_is_stuck = False

    def _path(self, key: str) -> str:
        return f"{self._folder}/{zlib.crc32(key.encode()) & 255:02x}/{key}"

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        def size(key: str) -> int | None:
            try:
                return os.stat(self._path(key)).st_size  # noqa: PTH116 - several times quicker than pathlib
            except FileNotFoundError:
                return None

        return [size(key) for key in keys]

    def get(self, keys: Sequence[str]) -> list[Value | None]:
        def read(key: str) -> Value | None:
            try:
                with io.FileIO(self._path(key)) as file:  # pathlib would take as long as the read
                    return read_value(file, os.fstat(file.fileno()).st_size)
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno not in (errno.EIO, errno.EACCES):
                    raise
                return b""  # a bad sector or a wrong owner spoils one entry, not the tier

        return [read(key) for key in keys]

    def put(self, writes: Sequence[Write]) -> int:
        def store(index: DiskIndex) -> int:
            if self._capacity:
                index.set_capacity(self._capacity)
                if self._remembered_bound() != self._capacity:
                    self._create(self._incoming, _bound_record(self._capacity))
                    self._incoming.replace(self._bound)
            _, pinned, capacity = index.totals()
            admitted = admissible(writes, capacity - pinned)
            values = {key: value for key, value in admitted if value is not None}
            index.record(admitted)
            victims = index.evict()
            resized = [
                key for key, size in zip(values, self.sizes(list(values)), strict=True) if size != len(values[key])
            ]
            self._unlink([*victims, *resized])
            index.commit()
            for key in victims:
                values.pop(key, None)
            self._write_files(values, index)
            return len(victims)

        for folder in (self._root, self._folder):
            self._make_folder(folder)
        return self._in_turn(store, self._timeout * _TIMEOUTS_PER_TURN)

    def delete(self, keys: Sequence[str]) -> None:
        self._unlink(keys)

        def forget(index: DiskIndex) -> None:
            # Another writer may have made one again meanwhile.
            index.forget([key for key, size in zip(keys, self.sizes(keys), strict=True) if size is None])
            index.commit()

        # A row with no file only wastes room until it is evicted, which is not worth a reader's wait.
        with suppress(OSError):
            if self._folder.exists():
                self._in_turn(forget, self._timeout / 4)

    def scan(self) -> Iterator[Item]:
        if not self._root.is_dir():
            raise FileNotFoundError(errno.ENOENT, "there is no such folder")
        uses: dict[str, float] = {}
        with suppress(OSError):  # a reader may lack the right to take turns
            if self._folder.exists():
                uses = self._in_turn(DiskIndex.last_uses, self._timeout * _TIMEOUTS_PER_TURN)
        return self._files(uses)

    def repair(self) -> None:
        def rebuild(index: DiskIndex) -> None:
            uses = index.last_uses()
            index.close()
            self._rebuild(uses)

        if self._folder.exists():
            self._in_turn(rebuild, self._timeout * _TIMEOUTS_PER_TURN)

    def _in_turn(self, work: Callable[[DiskIndex], Result], wait: float) -> Result:
        """The index is opened for each turn, since another process may have replaced it."""
        # Readers may be waiting for these writes, so a lock that has once stayed shut is only tried.
        wait = min(wait, self._timeout / 20) if self._lock_is_stuck else wait
        try:
            with filelock.FileLock(self._folder / "lock", mode=self._file_mode).acquire(wait, poll_interval=0.002):
                self._lock_is_stuck = False
                self._incoming.unlink(missing_ok=True)
                if self._index.exists():
                    try:
                        with closing(DiskIndex(self._index)) as index:
                            return work(index)
                    except (sqlite3.DatabaseError, UnicodeDecodeError, OverflowError, MemoryError) as error:
                        if not is_damage(error):
                            raise
                        log.warning("The index of %s is damaged, and is being made again from the files.", self._root)
                self._rebuild({})
                with closing(DiskIndex(self._index)) as index:
                    return work(index)
        except filelock.Timeout:
            self._lock_is_stuck |= wait >= self._timeout
            raise OSError(errno.EBUSY, "another process is holding its lock") from None
        except sqlite3.Error as error:
            raise OSError(f"its index cannot be written: {error}") from None

    def _remembered_bound(self) -> int | None:
        with suppress(OSError, ValueError):
            record = self._bound.read_bytes()
            if record == _bound_record(capacity := int(record.partition(b" ")[0])):
                return capacity
        return None

    def _rebuild(self, uses: dict[str, float]) -> None:
        for name in (f"{self._index.name}-journal", self._index.name):
            (self._folder / name).unlink(missing_ok=True)
        self._create(self._index, b"")
        with closing(DiskIndex(self._index)) as index:
            index.create(self._files(uses), self._capacity or self._remembered_bound(), _DEFAULT_SIZE)

    def _files(self, uses: dict[str, float]) -> Iterator[Item]:
        for number in range(256):
            try:
                found = list(os.scandir(f"{self._folder}/{number:02x}"))
            except FileNotFoundError:
                continue
            for file in found:
                if KEY.fullmatch(file.name) and file.path == self._path(file.name):
                    with suppress(FileNotFoundError):
                        yield Item(file.name, file.stat().st_size, uses.get(file.name) or file.stat().st_mtime)

    def _write_files(self, values: dict[str, Value], index: DiskIndex) -> None:
        keys = list(values)
        for number, key in enumerate(keys):
            try:
                path = Path(self._path(key))
                self._make_folder(path.parent)
                self._create(self._incoming, values[key])
                self._incoming.replace(path)
            except OSError:
                self._incoming.unlink(missing_ok=True)
                with suppress(sqlite3.Error):
                    self._unlink(keys[number:])
                    index.forget(keys[number:])
                    index.commit()
                raise

    def _create(self, path: Path, data: Value) -> None:
        # Not synced: after a power cut, an entry's checksum makes it a miss.
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, self._file_mode)) as file:
            self._hand_over(path, self._file_mode)
            file.write(data)

    def _make_folder(self, folder: Path) -> None:
        if not folder.exists():
            folder.mkdir(self._folder_mode, parents=True, exist_ok=True)
            self._hand_over(folder, self._folder_mode)

    def _hand_over(self, path: Path, mode: int) -> None:
        """Whatever the umask; and what root makes, as under sudo, belongs to the folder's owner."""
        if getattr(os, "geteuid", lambda: None)() == 0 and path.is_relative_to(self._folder) and path != self._folder:
            owner = self._folder.stat()
            os.chown(path, owner.st_uid, owner.st_gid)
        path.chmod(mode)

    def _unlink(self, keys: Sequence[str]) -> None:
        for key in keys:
            Path(self._path(key)).unlink(missing_ok=True)


def _bound_record(capacity: int) -> bytes:
    return b"%d %08x\n" % (capacity, zlib.crc32(b"%d" % capacity))

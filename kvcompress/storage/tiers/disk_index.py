"""The disk tier's record of sizes and last uses. Only writers need it, and it can be made again from the files."""

import sqlite3
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from kvcompress.storage.tier import KEY, Item, Write, is_pinned

# Triggers keep the totals, so that no step has to add up a million rows. A pinned key has no time of use.
_SCHEMA = """
CREATE TABLE entries (key TEXT PRIMARY KEY, size INTEGER NOT NULL, used INTEGER) WITHOUT ROWID;
CREATE INDEX by_use ON entries (used) WHERE used IS NOT NULL;
CREATE TABLE totals (total INTEGER, pinned INTEGER, capacity INTEGER);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN
    UPDATE totals SET total = total + new.size, pinned = pinned + new.size * (new.used IS NULL);
END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
    UPDATE totals SET total = total - old.size, pinned = pinned - old.size * (old.used IS NULL);
END;
"""
_TICKS_PER_SECOND = 10**6
_OTHER_FILES_BYTES = 64


class DamagedIndex(sqlite3.DatabaseError):
    """SQLite read it, but what it says cannot be true."""


class DiskIndex:
    """For one holder of the tier's lock. Changes count once `commit` is called."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path)
        try:
            # The journal alone survives a killed process. After a power cut, a damaged index is made again.
            self._db.execute("PRAGMA synchronous = OFF")
        except BaseException:
            self._db.close()
            raise

    def create(self, items: Iterable[Item], capacity: int | None, default_capacity: int) -> None:
        self._db.executescript(f"PRAGMA auto_vacuum = FULL; BEGIN; {_SCHEMA} INSERT INTO totals VALUES (0, 0, 0);")
        rows = ((key, size, None if is_pinned(key) else int(used * _TICKS_PER_SECOND)) for key, size, used in items)
        self._db.executemany("INSERT INTO entries VALUES (?, ?, ?)", sorted(rows))
        # A bound that is not known held at least what is here.
        self._db.execute("UPDATE totals SET capacity = coalesce(?, max(total, ?))", (capacity, default_capacity))
        self.commit()

    def totals(self) -> tuple[int, int, int]:
        """Bytes in all, bytes pinned, and the bound. The tier's own files count as pinned."""
        row = self._db.execute("SELECT total, pinned, capacity FROM totals").fetchone()
        if row is None or not all(isinstance(number, int) for number in row) or not 0 <= row[1] <= row[0]:
            raise DamagedIndex
        pages, free, page = (self._one(f"PRAGMA {name}") for name in ("page_count", "freelist_count", "page_size"))
        own = (pages - free) * page + _OTHER_FILES_BYTES
        return row[0] + own, row[1] + own, row[2]

    def set_capacity(self, capacity: int) -> None:
        self._db.execute("UPDATE totals SET capacity = ?", (capacity,))

    def record(self, writes: Sequence[Write]) -> None:
        """The first write becomes the most recently used, even if the clock has gone back."""
        latest = self._one("SELECT max(used) FROM entries WHERE used IS NOT NULL") or 0
        newest = max(int(time.time() * _TICKS_PER_SECOND), latest + len(writes))
        self.forget([key for key, value in writes if value is not None])
        added, touched = [], []
        for number, (key, value) in enumerate(writes):
            used = None if is_pinned(key) else newest - number
            touched.append((used, key)) if value is None else added.append((key, len(value), used))
        self._db.executemany("INSERT INTO entries VALUES (?, ?, ?)", added)
        self._db.executemany("UPDATE entries SET used = ? WHERE key = ?", touched)

    def evict(self) -> list[str]:
        """Forgets the least recently used keys until the rest fit, and returns them."""
        victims: list[str] = []
        while True:
            total, pinned, capacity = self.totals()
            if total <= max(capacity, pinned):
                return victims
            oldest = self._db.execute("SELECT key, size FROM entries WHERE used IS NOT NULL ORDER BY used LIMIT 256")
            chosen = []
            for key, size in oldest.fetchall():
                if not (isinstance(key, str) and KEY.fullmatch(key) and isinstance(size, int)):
                    raise DamagedIndex
                if total > capacity:
                    chosen.append(key)
                    total -= size
            if not chosen or self.forget(chosen) != len(chosen):
                raise DamagedIndex
            victims += chosen

    def forget(self, keys: Sequence[str]) -> int:
        return self._db.executemany("DELETE FROM entries WHERE key = ?", [(key,) for key in keys]).rowcount

    def last_uses(self) -> dict[str, float]:
        rows = self._db.execute("SELECT key, used FROM entries WHERE used IS NOT NULL")
        return {key: used / _TICKS_PER_SECOND for key, used in rows if isinstance(used, int)}

    def commit(self) -> None:
        self._db.commit()

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str) -> int:
        value = (self._db.execute(query).fetchone() or [None])[0]
        if not isinstance(value, int | None):
            raise DamagedIndex
        return value or 0


def is_damage(error: Exception) -> bool:
    """As against a full disk or missing permissions, which a new index would not cure."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY)

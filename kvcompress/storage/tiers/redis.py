"""`redis://`, `rediss://`, `unix://` and `redis+cluster://`: a Redis or Valkey server, or a cluster of them."""

import json
import math
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import islice
from typing import Any

from redis import exceptions

from kvcompress.core.errors import UsageError
from kvcompress.core.memory import Value
from kvcompress.core.quantities import parse_duration, parse_size
from kvcompress.storage.tier import KEY, Item, Tier, Write, admissible, is_pinned
from kvcompress.storage.tiers.redis_client import client_factory
from kvcompress.storage.tiers.redis_values import get_values
from kvcompress.storage.urls import TierUrl

_LEDGER = (files(__package__) / "redis_ledger.lua").read_text()
_SIZES = "local r = {} for i, key in ipairs(KEYS) do r[i] = tonumber(redis.pcall('STRLEN', key)) or 0 end return r"
_LEDGER_KEYS = ("order", "sizes", "expiries", "doomed", "leases", "totals")
_MICROSECONDS = 10**6
_SCAN_BATCH = 2000


class RedisTier(Tier):
    remote = True

    def __init__(self, url: TierUrl, timeout: float) -> None:
        self._connect, self._password = client_factory(url, timeout)
        self._capacity, self._ttl = url.take("size", parse_size), url.take("ttl", parse_duration)
        self._prefix = f"{url.take('prefix', _parse_prefix) or 'kvcompress'}:kv:"
        # The braces put these in one slot, and keep them apart from any value's key.
        self._ledger_keys = [f"{self._prefix}{{{self._prefix}}}{name}" for name in _LEDGER_KEYS]
        self._clustered = url.scheme.endswith("+cluster")
        self._client: Any = None
        self._connecting, self._counting = threading.Lock(), threading.Lock()

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        if self._clustered or not keys:
            return [size or None for size in self._read("STRLEN", keys)]
        # A lookup asks for a thousand keys, and a command for each costs several times more.
        with self._session() as client:
            pipeline = client.pipeline(transaction=False)
            for batch in _batches(self._prefix + key for key in keys):
                pipeline.eval(_SIZES, len(batch), *batch)
            return [size or None for sizes in pipeline.execute() for size in sizes]

    def get(self, keys: Sequence[str]) -> list[Value | None]:
        if not self._clustered:
            with self._session() as client:
                if (values := get_values(client, [self._prefix + key for key in keys])) is not None:
                    return values
        return self._read("GET", keys)

    def put(self, writes: Sequence[Write]) -> int:
        if any(value is not None for _, value in writes):
            room = self._ledger("room", self._capacity or 0)
            writes = admissible(writes, math.inf if room < 0 else room)
            if room >= 0 and self._clustered:
                self._count_survivors()
        sizes = [(key, -1 if value is None else len(value)) for key, value in writes]
        clock, evicted, doomed = self._ledger("admit", sizes, (self._ttl or 0) * _MICROSECONDS)
        victims = {key.decode() for key in doomed}

        expiry = ("PX", round(self._ttl * 1000)) if self._ttl else ()
        values = {key: value for key, value in writes if value is not None}
        sets = [  # the client sends a view as it is, but copies bytes several times
            ("SET", key, memoryview(value), *(() if is_pinned(key) else expiry))
            for key, value in values.items()
            if key not in victims
        ]
        renewals = [
            ("PEXPIRE", key, expiry[1]) for key, value in writes if expiry and value is None and not is_pinned(key)
        ]
        self._check(self._run(("UNLINK", key) for key in victims))  # first, and on every node, to make room
        results = self._run([*sets, *renewals])
        failed = {
            str(command[1]) for command, result in zip(sets, results, strict=False) if isinstance(result, Exception)
        }
        if values or victims:
            late = self._ledger("settle", clock, sorted(values.keys() - failed), sorted(failed))
            self._check(self._run(("UNLINK", key.decode()) for key in late))
        self._check(results)
        return int(evicted)

    def delete(self, keys: Sequence[str]) -> None:
        clock, doomed = self._ledger("evict", list(keys))
        self._check(self._run(("UNLINK", key.decode()) for key in doomed))
        self._ledger("settle", clock, [], [])

    def scan(self) -> Iterator[Item]:
        """Asks the server, not the ledger, so that nothing of ours is missed."""
        for keys in _batches(self._stored_keys()):
            with self._session() as client:
                uses = client.zmscore(self._ledger_keys[0], keys)
            for key, size, used in zip(keys, self.sizes(keys), uses, strict=True):
                if size is not None:
                    yield Item(key, size, used / _MICROSECONDS if used else time.time() if is_pinned(key) else 0)

    def repair(self) -> None:
        """The server may have evicted values, or parts of the ledger, by a policy of its own."""
        with self._session() as client:
            recorded = {key.decode() for key, _ in client.hscan_iter(self._ledger_keys[1], count=_SCAN_BATCH)}
        for keys in _batches(recorded.union(self._stored_keys())):
            self._ledger("correct", [(key, size or 0) for key, size in zip(keys, self.sizes(keys), strict=True)])

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.close()

    def _count_survivors(self) -> None:
        """The ledger's node may have come back empty, while the other nodes kept their values."""
        if self._ledger("counted", False) or not self._counting.acquire(blocking=False):
            return
        try:
            self.repair()
            self._ledger("counted", True)
        finally:
            self._counting.release()

    def _stored_keys(self) -> set[str]:
        with self._session() as client:
            names = client.scan_iter(match=f"{self._prefix}*", count=_SCAN_BATCH)
            keys = (name.decode(errors="replace").removeprefix(self._prefix) for name in names)
            return {key for key in keys if KEY.fullmatch(key)}

    def _read(self, command: str, keys: Sequence[str]) -> list[Any]:
        results = self._run((command, key) for key in keys)
        # Someone's value of another type under our key is just not our entry.
        results = [None if isinstance(found, Exception) and "WRONGTYPE" in str(found) else found for found in results]
        self._check(results)
        return results

    def _run(self, commands: Iterable[tuple[Any, ...]]) -> list[Any]:
        """One round trip. A command that the server refuses gives its error as its result."""
        with self._session() as client:
            pipeline = client.pipeline(transaction=False)
            for name, key, *arguments in commands:
                pipeline.execute_command(name, self._prefix + key, *arguments)
            results: list[Any] = pipeline.execute(raise_on_error=False)
            return results

    def _check(self, results: list[Any]) -> None:
        for error in (result for result in results if isinstance(result, Exception)):
            with self._session():
                raise error

    def _ledger(self, step: str, *arguments: object) -> Any:
        # Sent whole each time, which costs a few kilobytes and cannot miss on a restarted server.
        with self._session() as client:
            return client.eval(_LEDGER, len(self._ledger_keys), *self._ledger_keys, step, json.dumps(arguments))

    @contextmanager
    def _session(self) -> Iterator[Any]:
        """Gives the client, and turns its errors into those of the `Tier` contract, without the password."""
        try:
            with self._connecting:
                client = self._client = self._client or self._connect()
            yield client
        except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
            message = str(error) or type(error).__name__
            message = message.replace(self._password, "***") if self._password else message
            refused = isinstance(error, exceptions.ResponseError) and not isinstance(error, exceptions.ClusterError)
            if not refused:
                self._client = None  # a cluster may come back with other nodes
            raise (OSError if refused else ConnectionError)(message) from None


def _parse_prefix(text: str) -> str:
    if not re.fullmatch(r"[\w.:/-]+", text, re.ASCII):
        raise UsageError("use only letters, digits and . : / _ -")
    return text


def _batches(keys: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(keys)
    while batch := list(islice(rest, _SCAN_BATCH)):
        yield batch

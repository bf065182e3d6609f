"""Restoring from Redis through a rate-limited loopback proxy, compressed and not."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import get_context
from statistics import median
from typing import Any

import numpy as np

import kvcompress as kvc
from benchmarks.speed.measuring import Row, faster, figure, take_turns
from benchmarks.speed.workload import Workload

GBITS = (0.5, 1, 2, 4, 8)
_CHUNK = 2**18
# A link that has been idle, or a sleep that overran, is made up for by at most this many seconds.
_BURST = 0.002


class _Wire:
    """One direction of the link, which all connections share."""

    def __init__(self, gbits: Any) -> None:
        self._gbits, self._free_at, self._lock = gbits, 0.0, threading.Lock()

    def carry(self, source: socket.socket, target: socket.socket) -> None:
        buffer = memoryview(bytearray(_CHUNK))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                with self._lock:
                    due = max(self._free_at, time.monotonic() - _BURST) + 8 * size / (self._gbits.value * 1e9)
                    self._free_at = due
                time.sleep(max(due - time.monotonic(), 0))
                target.sendall(buffer[:size])
        target.close()


def proxy(listener: socket.socket, port: int, gbits: Any) -> None:
    wires = _Wire(gbits), _Wire(gbits)
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for wire, (source, target) in zip(wires, (ends, ends[::-1]), strict=True):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=wire.carry, args=(source, target), daemon=True).start()


@contextmanager
def slow_link(port: int) -> Iterator[tuple[str, Any]]:
    """The URL, and the link's speed to set."""
    context = get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=proxy, args=(listener, port, gbits := context.Value("d", GBITS[-1])))
        process.start()
        try:
            yield f"redis://127.0.0.1:{listener.getsockname()[1]}/0", gbits
        finally:
            process.kill()


def measure(workload: Workload) -> Iterator[Row]:
    cache, rows = workload.cache(), []
    with workload.redis() as server, slow_link(server.port) as (url, gbits), ExitStack() as stores:

        def restorer(codec: str) -> Any:
            store = stores.enter_context(
                kvc.Store(f"{url}?prefix={codec}", codec, profile=workload.profile(), timeout=60)
            )
            store.put(cache)
            store.flush()

            def restore() -> None:
                assert store.get(kvc.Namespace.of(cache.layout), cache.token_ids).tokens == cache.tokens

            return restore

        restorers = restorer("transform"), restorer("none")
        for gbits.value in GBITS:
            work = f"Restoring `transform` over {gbits.value:g} Gbit/s"
            rows.append(faster(work, "the uncompressed cache", *take_turns(workload.turns, *restorers), None))
    yield rows[GBITS.index(1)]
    gains = np.log([row.figure for row in rows])
    # The proxy and the client share the cores, and fall short of the faster links.
    reached = np.maximum.accumulate([8e-9 * cache.nbytes / median(row.theirs) for row in rows])
    assert (reached <= 1.05 * np.array(GBITS)).all(), f"the link carried {reached} Gbit/s"
    tie = float(np.exp(np.interp(0, np.maximum.accumulate(-gains), np.log(reached))))
    note = (
        "interpolated, among the speeds that raw bytes reached"
        if gains[0] > 0 > gains[-1]
        else "or beyond all that were tried"
    )
    yield figure("The link speed at which they tie", "the uncompressed cache", tie, "Gbit/s", note=note)

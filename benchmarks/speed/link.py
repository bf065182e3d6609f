"""Restoring from Redis through a rate-limited loopback proxy, compressed and not."""

from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from typing import Any

import numpy as np

import kvcompress as kvc
from benchmarks.speed.measuring import Row, faster, figure, take_turns
from benchmarks.speed.wire import slow_link
from benchmarks.speed.workload import Workload

GBITS = (0.5, 1, 2, 4, 8)


def measure(workload: Workload) -> Iterator[Row]:
    cache, rows = workload.cache(), []
    with workload.redis() as server, slow_link(server.port, GBITS[-1]) as (port, gbits), ExitStack() as stores:
        url = f"redis://127.0.0.1:{port}/0"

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

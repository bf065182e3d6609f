"""Fetching a long prompt from S3, through a loopback proxy that adds a distant server's latency and a link's limit."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

import kvcompress as kvc
from benchmarks.speed.measuring import Row, Unavailable, figure, slower, take_turns
from benchmarks.speed.scale import TOKENS, lengthened
from benchmarks.speed.wire import slow_link
from benchmarks.speed.workload import Workload
from kvcompress.storage.keys import ENTRY_TOKENS
from kvcompress.storage.load.sinks import FrameSink

ROUND_TRIP, GBITS = 0.03, 1


def measure(workload: Workload) -> Iterator[Row]:
    from support import seaweed

    if shutil.which("weed") is None:
        raise Unavailable("there is no weed, SeaweedFS's server")
    profile = workload.profile()
    cache = lengthened(workload.cache(), TOKENS, profile)
    namespace, ids = kvc.Namespace.of(cache.layout), cache.token_ids

    with ExitStack() as stack:
        stack.enter_context(seaweed.dummy_keys())
        server = seaweed.Seaweed(workload.folder())
        stack.callback(server.stop)
        port, _ = stack.enter_context(slow_link(server.port, GBITS, ROUND_TRIP))
        counter = stack.enter_context(seaweed.Proxy(server))
        near, far, counted = (
            kvc.Store(url, "transform", profile=profile, timeout=60)
            for url in (server.url(), seaweed.url_at(port, server.prefix), counter.url())
        )
        near.put(cache)
        near.close()
        del cache

        def fetch(store: kvc.Store) -> None:
            assert store.read_into(FrameSink(), namespace, ids).plan.tokens == TOKENS

        (seconds,) = take_turns(workload.turns, lambda: fetch(far))
        fetch(counted)
    size = counted.stats().tiers[0].bytes_read
    on_the_wire = 8 * size / (GBITS * 1e9)
    yield slower(
        "Looking up and fetching 32,768 tokens of `transform` from S3, at 30 ms and 1 Gbit/s",
        "1.5 times its bytes' time, plus 150 ms",
        seconds,
        [1.5 * on_the_wire + 0.15] * len(seconds),
        1,
        f"{size / 1e6:.0f} MB, in {median(seconds) / on_the_wire:.2f} times their own time",
    )
    requests = len(counter.requests)
    yield figure(
        "Its requests", "", requests / (TOKENS / ENTRY_TOKENS), "for each 256 tokens", note=f"{requests} in all"
    )

"""Reading stored entries through the store's tiers, beside the plainest reading of the same bytes."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import redis

import kvcompress as kvc
from benchmarks.speed.measuring import Row, faster, take_turns
from benchmarks.speed.workload import Workload
from kvcompress.storage.guard import guard_all
from kvcompress.storage.registry import open_url
from kvcompress.storage.tier import is_pinned

Plain = Callable[[list[str]], Callable[[], list[bytes]]]


def compare(workload: Workload, name: str, url: str, codec: str, beside: str, plain: Plain) -> Row:
    with kvc.Store(url, codec, profile=workload.profile(), timeout=30) as store:
        store.put(workload.cache())
    opened = open_url(url)
    sizes = {item.key: item.size for item in opened.tier.scan() if not is_pinned(item.key)}
    (tier,), keys, total = guard_all([opened]), list(sizes), sum(sizes.values())
    theirs = plain(keys)
    assert tier.get(keys, total) == theirs() and total
    times = take_turns(workload.quick_turns, lambda: tier.get(keys, total), theirs)
    return faster(
        f"{name} reads of `{codec}` entries", beside, *times, 0.8, f"{len(keys)} entries, {total / 1e6:.1f} MB"
    )


def file_reads(folder: Path) -> Plain:
    def read(path: str) -> bytes:
        with io.FileIO(path) as file:
            return file.readall()

    def prepared(keys: list[str]) -> Callable[[], list[bytes]]:
        paths = {path.name: str(path) for path in folder.rglob("*")}
        return lambda: [read(paths[key]) for key in keys]

    return prepared


def pipelined_gets(url: str, prefix: str) -> Plain:
    client = redis.Redis.from_url(url, socket_read_size=2**19)  # quicker than its default

    def get(keys: list[str]) -> list[bytes]:
        pipeline = client.pipeline(transaction=False)
        for key in keys:
            pipeline.get(f"{prefix}:kv:{key}")
        return pipeline.execute()

    return lambda keys: lambda: get(keys)


def measure(workload: Workload) -> Iterator[Row]:
    with workload.redis() as server:
        for codec in ("transform", "lossless"):
            folder, url = workload.folder(), f"{server.url}?prefix={codec}"
            yield compare(workload, "Disk", str(folder), codec, "plain reads", file_reads(folder))
            yield compare(workload, "Redis", url, codec, "pipelined GETs", pipelined_gets(server.url, codec))

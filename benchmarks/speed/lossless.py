"""`lossless` beside zipnn and Zstandard, from a cache's tensors to bytes and back."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import torch
import zstandard
from zipnn import ZipNN

import kvcompress as kvc
from benchmarks.speed.measuring import Row, Timed, faster, figure, take_turns
from benchmarks.speed.workload import Workload
from kvcompress.core.tensors import bytes_of


def compare(cache: kvc.KVCache, threads: int, turns: int) -> Iterator[Row]:
    os.environ["KVCOMPRESS_THREADS"] = str(threads)
    tensors, zipnn, pool = (
        list(cache.parts()),
        ZipNN(input_format="torch", threads=threads),
        ThreadPoolExecutor(threads),
    )
    spread: Callable = map if threads == 1 else pool.map  # Zstandard's own threads cannot decode

    def zipnn_encode() -> Timed:
        zipped.clear()
        copies, started = [tensor.clone() for tensor in tensors], perf_counter()  # it overwrites its input
        zipped[:] = map(zipnn.compress, copies)
        return Timed(perf_counter() - started)

    def zstd_encode() -> list[bytes]:
        return list(spread(lambda tensor: zstandard.compress(bytes_of(tensor), 1), tensors))

    data, zipped, deflated = kvc.compress(cache), [], zstd_encode()
    encoding = take_turns(turns, lambda: kvc.compress(cache), zipnn_encode, zstd_encode)
    assert all(map(torch.equal, tensors, kvc.decompress(data).parts()))
    assert all(map(torch.equal, tensors, map(zipnn.decompress, zipped)))
    decoding = take_turns(
        turns,
        lambda: kvc.decompress(data),
        lambda: list(map(zipnn.decompress, zipped)),
        lambda: list(spread(zstandard.decompress, deflated)),
    )
    peers = {"zipnn": zipped, "zstd level 1": deflated}
    for direction, (ours, *others) in (("encoding", encoding), ("decoding", decoding)):
        for name, theirs in zip(peers, others, strict=True):
            yield faster(f"`lossless` {direction}, {threads} thread{'s' * (threads > 1)}", name, ours, theirs, 1)
    for name, pieces in peers.items() if threads == 1 else ():
        share = len(data) / sum(map(len, pieces))
        yield figure("`lossless` size", name, share, "times the bytes", "under 1", share < 1)


def measure(workload: Workload) -> Iterator[Row]:
    for threads in (1, 2):
        yield from compare(workload.cache(), threads, workload.quick_turns)

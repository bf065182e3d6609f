"""Gathering from and scattering to an engine's blocks, beside a contiguous copy of the same bytes."""

from collections.abc import Callable, Iterator
from time import perf_counter

import torch

import kvcompress as kvc
from benchmarks.speed.measuring import Row, Timed, faster, take_turns
from benchmarks.speed.workload import Workload
from kvcompress.connectors.paged import Blocks, PagedCache, paged_layer
from kvcompress.core.tensors import allocate
from kvcompress.eval.contenders import seconds_since

BLOCK_TOKENS = 32


def compare(cache: kvc.KVCache, layout: str, turns: int) -> Iterator[Row]:
    heads, tokens, width = (first := next(cache.parts())).shape
    blocks = 2 * tokens // BLOCK_TOKENS
    memories = [first.new_zeros(blocks, heads, BLOCK_TOKENS, 2 * width) for _ in cache.layers]
    paged = PagedCache([paged_layer(layout, memory) for memory in memories], cache.layout.model)
    table = Blocks(torch.randperm(blocks, generator=torch.Generator().manual_seed(0)))
    flat = torch.cat([tensor.flatten() for tensor in cache.parts()])
    existing = flat.clone()

    def timed(work: Callable[[], object]) -> Callable[[], Timed]:
        def run() -> Timed:
            started, _ = perf_counter(), work()
            return Timed(seconds_since(started, first.device))

        return run

    def copy_to_new() -> torch.Tensor:
        return next(allocate([(flat.shape, flat.dtype)], flat.device)).copy_(flat)

    scatter, copy = take_turns(turns, timed(lambda: paged.scatter(cache, table)), timed(lambda: existing.copy_(flat)))
    assert all(map(torch.equal, cache.parts(), paged.gather(table, 0, tokens).parts()))
    gather, again = take_turns(turns, timed(lambda: paged.gather(table, 0, tokens)), timed(copy_to_new))
    where = f"the `{layout}` layout" + ("" if first.is_cpu else " on a GPU")
    yield faster(f"Scatter to {where}", "a contiguous copy", scatter, copy, 0.5)
    yield faster(f"Gather from {where}", "a contiguous copy, also into new memory", gather, again, 0.5)


def measure(workload: Workload, device: str = "cpu") -> Iterator[Row]:
    for layout in ("cpu", "gpu") if device == "cpu" else ("gpu",):
        yield from compare(workload.cache().to_device(device), layout, workload.quick_turns)

"""In Transformers: a hit, a miss and encoding, beside plain `generate`."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from time import perf_counter

import torch

import kvcompress as kvc
from benchmarks.speed.measuring import Row, Timed, faster, slower, take_turns
from benchmarks.speed.workload import TOKENS, Workload
from kvcompress.connectors.transformers.generation import FirstTokenClock
from kvcompress.eval.contenders import seconds_since


def measure(workload: Workload, device: str = "cpu") -> Iterator[Row]:
    (model, _, dtype), profile = workload.loaded(device), workload.profile()
    cache, salts = workload.cache().to_device(model.device), map(str, count())
    ids = cache.token_ids[None].to(model.device)
    store = kvc.Store(workload.folder(), "transform", profile=profile)

    def first_token(generate, **options) -> Timed:
        clock, started = FirstTokenClock(), perf_counter()
        generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False, streamer=clock, **options)
        return Timed(clock.time - started)

    def with_store(salt: str | None, restored: int) -> Timed:
        before = store.stats().hit_tokens
        timed = first_token(partial(kvc.generate, model), store=store, salt=salt, cache_dtype=dtype)
        store.flush()
        assert store.stats().hit_tokens - before == restored
        assert store.lookup(kvc.namespace(model, dtype=dtype, salt=salt), ids) == TOKENS
        return timed

    def encode() -> Timed:
        started = perf_counter()
        kvc.compress(cache, "transform", profile=profile)
        return Timed(seconds_since(started, model.device))

    with_store(None, 0)
    with_store(None, TOKENS - 1)
    hit, prefill, miss, encoding = take_turns(
        workload.turns,
        lambda: with_store(None, TOKENS - 1),
        lambda: first_token(model.generate),
        lambda: with_store(next(salts), 0),
        encode,
        warm_up=device != "cpu",
    )
    where = "Transformers" if device == "cpu" else f"Transformers on {torch.cuda.get_device_name()}"
    beside, stored = f"prefill in {str(model.dtype).removeprefix('torch.')}", store.stats().tiers[0].ratio
    yield faster(f"First token from disk, {where}", beside, hit, prefill, 15, f"{stored:.1f} times smaller")
    yield slower(f"First token of a miss with saving on, {where}", "that prefill", miss, prefill, 1.05)
    yield slower("Encoding with `transform`", "that prefill", encoding, prefill, 0.15)

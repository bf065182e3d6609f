"""In vLLM: hits from disk and from Redis, and a miss, beside an engine with no connector."""

from collections.abc import Iterator
from itertools import count
from time import perf_counter
from typing import Any

from benchmarks.speed.engines import engine, flush
from benchmarks.speed.measuring import Row, Timed, faster, slower, take_turns
from benchmarks.speed.workload import TOKENS, Workload


def first_token(llm: Any, ids: list[int], salt: str, restored: int) -> Timed:
    from vllm import SamplingParams

    assert llm.reset_prefix_cache()
    prompt, sampling = {"prompt_token_ids": ids, "cache_salt": salt}, SamplingParams(temperature=0, max_tokens=1)
    started = perf_counter()
    (result,) = llm.generate(prompt, sampling, use_tqdm=False)
    seconds = perf_counter() - started
    flush(llm)
    assert result.num_cached_tokens == restored
    return Timed(seconds)


def measure(workload: Workload) -> Iterator[Row]:
    ids, salts, room = workload.ids(), map(str, count()), TOKENS + 256
    with (
        workload.redis() as server,
        engine(workload, None, room) as plain,
        engine(workload, str(workload.folder()), room) as on_disk,
        engine(workload, server.url, room) as in_redis,
    ):
        for stored in (on_disk, in_redis):
            for restored in (0, TOKENS - 1):
                stored(first_token, ids, "kept", restored)
        disk, redis, prefill, miss = take_turns(
            workload.turns,
            lambda: on_disk(first_token, ids, "kept", TOKENS - 1),
            lambda: in_redis(first_token, ids, "kept", TOKENS - 1),
            lambda: plain(first_token, ids, next(salts), 0),
            lambda: on_disk(first_token, ids, next(salts), 0),
            warm_up=False,
        )
    yield faster("First token from disk, vLLM", "vLLM's prefill", disk, prefill, 10)
    yield faster("First token from Redis, vLLM", "vLLM's prefill", redis, prefill, 10)
    yield slower("First token of a miss with saving on, vLLM", "no connector", miss, prefill, 1.05)

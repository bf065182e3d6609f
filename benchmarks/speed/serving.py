"""vLLM under concurrent requests that share more prefixes than its own cache holds."""

import random
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.speed.engines import engine, flush
from benchmarks.speed.measuring import Row, Timed, faster, figure, take_turns
from benchmarks.speed.workload import Workload

PREFIXES, PREFIX_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 12, 1024, 32, 16
AT_ONCE, OWN_PREFIXES = 4, 4.5


def serve(llm: Any, prompts: list[list[int]], reply_tokens: int) -> tuple[float, list[float], list[float]]:
    """The time for all, each request's wait for its first token, and the waits between later ones."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=reply_tokens, ignore_eos=True)
    waiting, last_heard, firsts, gaps, started = list(enumerate(prompts)), {}, [], [], perf_counter()
    while waiting or last_heard:
        while waiting and len(last_heard) < AT_ONCE:
            number, ids = waiting.pop(0)
            llm.llm_engine.add_request(str(number), {"prompt_token_ids": ids}, sampling)
            last_heard[str(number)] = perf_counter()
        for output in llm.llm_engine.step():
            waits = firsts if len(output.outputs[0].token_ids) == 1 else gaps
            waits.append(perf_counter() - last_heard.pop(output.request_id))
            if not output.finished:
                last_heard[output.request_id] = perf_counter()
    flush(llm)
    assert len(firsts) + len(gaps) == len(prompts) * reply_tokens
    return perf_counter() - started, firsts, gaps


def measure(workload: Workload) -> Iterator[Row]:
    turns = min(workload.turns, 3)
    ids = workload.ids(PREFIXES * (PREFIX_TOKENS + turns * QUESTION_TOKENS))
    prefixes = np.reshape(ids[: PREFIXES * PREFIX_TOKENS], (PREFIXES, -1)).tolist()
    questions = np.reshape(ids[PREFIXES * PREFIX_TOKENS :], (turns, PREFIXES, -1)).tolist()
    choose = random.Random(0).choice
    rounds = [[choose(prefixes) + question for question in asked] for asked in questions]
    room = int(OWN_PREFIXES * PREFIX_TOKENS)
    with engine(workload, str(workload.folder()), room) as ours, engine(workload, None, room) as plain:
        waits = {call: ([], []) for call in (ours, plain)}

        def turns_of(call) -> Iterator[Timed]:
            # The plain engine can keep only the last few, so the others would be wasted time.
            call(serve, prefixes if call is ours else prefixes[-round(OWN_PREFIXES + 0.5) :], 1)
            for prompts in rounds:
                seconds, *found = call(serve, prompts, REPLY_TOKENS)
                for kept, new in zip(waits[call], found, strict=True):
                    kept += new
                yield Timed(seconds)

        times = take_turns(turns, turns_of(ours).__next__, turns_of(plain).__next__, warm_up=False)
    yield faster(f"vLLM serving {AT_ONCE} requests at once", "no connector", *times, 2)
    for kind, with_store, without in zip(("the first token", "later tokens"), *waits.values(), strict=True):
        slowest, theirs = np.percentile(with_store, 99), np.percentile(without, 99)
        note = f"{1000 * slowest:,.0f} and {1000 * theirs:,.0f} ms, among {len(with_store)} waits"
        yield figure(f"Its p99 wait for {kind}", "no connector", float(slowest / theirs), "times the time", note=note)

"""A context's passages as retrieved documents: each is cached alone, and they are joined for each question."""

from collections.abc import Iterator
from itertools import pairwise
from time import perf_counter

import torch
from msgspec.structs import astuple

from kvcompress.connectors.transformers.extraction import gather
from kvcompress.connectors.transformers.joining import join_documents, joinable_ropes
from kvcompress.connectors.transformers.joining_settings import Joining
from kvcompress.core.cache import KVCache
from kvcompress.eval.contenders import Contender, Cost, Transfer, seconds_since
from kvcompress.eval.engines import Engine
from kvcompress.eval.tasks import Case


class Retrieved:
    """`starts` has the position of each document in the case's context. What lies before the first is the opening."""

    def __init__(self, engine: Engine, case: Case, starts: list[int], transfer: Transfer) -> None:
        self._engine, self._case, self._opening, self._transfer = engine, case, starts[0], transfer
        self._ropes, opening = joinable_ropes(engine.model), case.context[: starts[0]]
        spans = pairwise([*starts, len(case.context)])
        self._caches = [engine.prefill(opening + case.context[start:stop])[0] for start, stop in spans]
        self._restored: dict[str, tuple[list[KVCache], Cost]] = {}

    def joined(self, contender: Contender) -> Iterator[tuple[KVCache, Cost]]:
        """For each question. The costs add up to one trip for every document, and a join's mean time as decoding."""
        model, how = self._engine.model, contender.stages[0]
        assert isinstance(how, Joining)
        caches, trip = self._stored(contender)
        for number, prompt in enumerate(self._case.prompts):
            started, cost = perf_counter(), Cost(0) if number else Cost(*astuple(trip))
            cache = join_documents(model, self._ropes, caches, self._opening, torch.tensor(prompt), how)
            cost.decode_seconds += seconds_since(started, model.device) / len(self._case.prompts)
            yield gather(model, cache), cost

    def _stored(self, contender: Contender) -> tuple[list[KVCache], Cost]:
        if len(contender.stages) == 1:
            return self._caches, Cost(sum(cache.nbytes for cache in self._caches))
        coder = contender._replace(stages=contender.stages[1:])
        if (key := coder.settings) not in self._restored:
            device = self._engine.facts.device
            caches, costs = zip(
                *(coder.round_trip(cache, device, self._transfer) for cache in self._caches), strict=True
            )
            self._restored = {key: (list(caches), Cost(*map(sum, zip(*map(astuple, costs), strict=True))))}
        return self._restored[key]

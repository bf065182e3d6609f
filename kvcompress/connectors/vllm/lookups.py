"""The scheduler's lookups, on threads of their own."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcompress.connectors.paged.hooks import namespace_for
from kvcompress.connectors.vllm.adapters import Adapters
from kvcompress.connectors.vllm.messages import Section
from kvcompress.connectors.vllm.settings import Settings, log
from kvcompress.core.quantities import parse_duration
from kvcompress.storage.index.finder import Finder
from kvcompress.storage.index.plan import LoadPlan
from kvcompress.storage.keys import Chain

_THREADS = 2
# A lookup is given up when none has ended for this many timeouts. Only remote tiers time out by themselves.
_PATIENCE = 5


class Answer(NamedTuple):
    adapter: str | None
    tokens: int = 0  # can be loaded
    end: int = 0  # of the entries that hold those
    kept: int = 0  # the same in the last tier alone
    plans: tuple[LoadPlan, ...] = ()  # for each section
    miss: str | None = None


class Lookup(NamedTuple):
    answer: Future[Answer | str]
    started: float


class Lookups:
    """Under an `era`, requests meet only what was stored under the same one."""

    def __init__(self, settings: Settings, workers: int) -> None:
        timeout = parse_duration(settings.timeout)
        self.finder = Finder(settings.urls, workers, timeout)
        self.sections: list[Section] = []
        self.era: str | None = None
        self._patience, self._adapters = _PATIENCE * timeout, Adapters()
        self._threads = ThreadPoolExecutor(_THREADS, "kvcompress-lookup")
        self._pending: set[Future[Answer | str]] = set()
        self._last_ended = 0.0

    def start(self, request: Any, ids: NDArray[np.int64] | None) -> Lookup:
        """Without `ids`, only the request's adapter is worked out."""
        if ids is None and request.lora_request is None:
            known: Future[Answer | str] = Future()
            known.set_result(self._look(None, None, None, self.era))
            return Lookup(known, 0)
        answer = self._threads.submit(self._look, request.lora_request, request.cache_salt or None, ids, self.era)
        self._pending.add(answer)
        answer.add_done_callback(self._pending.discard)
        return Lookup(answer, time.monotonic())

    def has_ended(self, lookup: Lookup) -> bool:
        return lookup.answer.done() or time.monotonic() > max(lookup.started, self._last_ended) + self._patience

    def answer_to(self, lookup: Lookup) -> Answer | str:
        """Or the reason why the request must do without the store."""
        if lookup.answer.cancel() or not lookup.answer.done():
            return "lookup_failed"
        if error := lookup.answer.exception():
            log.warning("A lookup failed: %s", error)
        return "lookup_failed" if error else lookup.answer.result()

    def await_one(self, seconds: float) -> None:
        wait(self._pending.copy(), seconds, FIRST_COMPLETED)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.finder.close()

    def _look(self, lora: Any, salt: str | None, ids: NDArray[np.int64] | None, era: str | None) -> Answer | str:
        digest = None if lora is None else self._adapters.digest(lora)
        if lora is not None and digest is None:
            return "adapter"
        adapter = digest if era is None else f"{digest} since {era}"
        if ids is None:
            return Answer(adapter)
        # A hit needs every section. The model's comes last, since its states fix where the hit ends.
        tokens, founds = len(ids) - 1, []
        for section in reversed(self.sections):
            keyed, variant = section.keyed(ids, adapter)
            chain = Chain(namespace_for(section.namespace, salt, variant), keyed)
            founds.append(self.finder.lookup(chain, section.outline, min(tokens, len(keyed)), section.whole_windows))
            tokens = founds[-1].tokens
        self._last_ended = time.monotonic()
        kept = min(
            found.kept + section.lookahead * bool(found.kept)
            for found, section in zip(founds[::-1], self.sections, strict=True)
        )
        plans = tuple(found.plan or LoadPlan() for found in founds[::-1])
        miss = next((found.miss for found in founds[::-1] if found.miss), None)
        return Answer(adapter, tokens, founds[-1].end, kept, plans, miss)

"""Our statistics, on their way from the scheduler and the workers to vLLM's `/metrics`."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvcompress.storage.metrics import STORE_COUNTERS, TIER_COUNTERS
from kvcompress.storage.stats import StoreStats

_INTERVAL = 0.5
_PROCESS, _TIER = ("process",), ("process", "tier")

# By name: the meaning, and the labels beside vLLM's own.
_COUNTERS: dict[str, tuple[str, tuple[str, ...]]] = {
    **{name: (STORE_COUNTERS[name], ()) for name in ("requests", "requested_tokens", "hit_tokens")},
    "failed_loads": ("Loads that failed after a hit.", ()),
    "bypassed_requests": ("Requests that neither load nor save.", ()),
    **{name: (STORE_COUNTERS[name], _PROCESS) for name in ("dropped_writes", "failed_writes")},
    **{f"tier_{name}": (meaning, _TIER) for name, meaning in TIER_COUNTERS.items()},
    "tier_calls": ("Calls made to the tier.", _TIER),
    "tier_seconds": ("Time spent in those calls.", _TIER),
}
_GAUGES = {"tier_available": ("1 unless the tier is being skipped.", _TIER)}

Sample = tuple[str, tuple[str, ...], float]


@dataclass
class Stats(KVConnectorStats):
    """`data["samples"]` has each counter's increase and each gauge's value, as (name, labels, number)."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data.get("samples")

    def aggregate(self, other: "Stats") -> "Stats":
        merged: dict[tuple[str, tuple[str, ...]], float] = {}
        for name, labels, number in (*self.data.get("samples", ()), *other.data.get("samples", ())):
            merged[name, tuple(labels)] = number + (merged.get((name, tuple(labels)), 0) if name in _COUNTERS else 0)
        return Stats({"samples": [(*key, number) for key, number in merged.items()]})

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's periodic log line."""
        totals = Counter[str]()
        for name, _, number in self.data.get("samples", ()):
            totals[name] += number
        return {name: totals[name] for name in ("hit_tokens", "failed_loads", "tier_bytes_written", "tier_errors")}


class Sampler:
    """Turns one process's running totals into what has changed."""

    def __init__(self, process: str) -> None:
        self._process, self._due = process, 0.0
        self._sent: dict[tuple[str, tuple[str, ...]], float] = {}

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def hurry(self) -> None:
        """The engine may stop stepping after this step."""
        self._due = 0

    def changes(self, stats: StoreStats, counts: Mapping[str, int]) -> Stats | None:
        self._due, samples = time.monotonic() + _INTERVAL, []
        for name, labels, number in (*self._totals(stats), *((name, (), count) for name, count in counts.items())):
            if number != (before := self._sent.get((name, labels))):
                samples.append((name, labels, number - (before or 0) if name in _COUNTERS else number))
                self._sent[name, labels] = number
        return Stats({"samples": samples}) if samples else None

    def _totals(self, stats: StoreStats) -> Iterator[Sample]:
        for name in ("dropped_writes", "failed_writes"):
            yield name, (self._process,), getattr(stats, name)
        for tier in stats.tiers:
            labels = self._process, tier.name
            yield from ((f"tier_{name}", labels, getattr(tier, name)) for name in TIER_COUNTERS)
            yield "tier_calls", labels, sum(latency.calls for latency in tier.latency.values())
            yield "tier_seconds", labels, sum(latency.seconds for latency in tier.latency.values())
            yield "tier_available", labels, int(tier.available)


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {
            name: kind(name=f"vllm:kvcompress_{name}", documentation=meaning, labelnames=[*self._labelnames, *labels])
            for kind, described in ((self._counter_cls, _COUNTERS), (self._gauge_cls, _GAUGES))
            for name, (meaning, labels) in described.items()
        }
        for engine in self.per_engine_labelvalues:
            self.observe({"samples": [(name, (), 0) for name, (_, labels) in _COUNTERS.items() if not labels]}, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, labels, number in transfer_stats_data.get("samples", ()):
            metric = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], *labels)
            (metric.inc if name in _COUNTERS else metric.set)(number)

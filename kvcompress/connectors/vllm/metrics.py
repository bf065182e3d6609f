"""Our statistics, on their way from the scheduler and the workers to vLLM's `/metrics`."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvcompress.connectors.vllm.settings import Settings
from kvcompress.connectors.vllm.wishes import BYPASS_REASONS
from kvcompress.core.quantities import parse_duration
from kvcompress.storage.guard import GuardedTier, guard_all
from kvcompress.storage.metrics import STORE_COUNTERS, TIER_COUNTERS
from kvcompress.storage.registry import open_urls
from kvcompress.storage.stats import LATENCY_BOUNDS, MISS_REASONS, StoreStats
from kvcompress.storage.tier import PROBE_KEYS

_INTERVAL, _WATCH_INTERVAL = 0.5, 2.0
_PROCESS, _TIER = ("process",), ("process", "tier")
_FRONT_END = "frontend"

# By name: the meaning, and the labels beside vLLM's own.
_Described = dict[str, tuple[str, tuple[str, ...]]]
_COUNTERS: _Described = {
    **{name: (STORE_COUNTERS[name], ()) for name in ("requests", "requested_tokens", "hit_tokens")},
    "misses": ("Lookups that found less than the whole prompt.", ("reason",)),
    "failed_loads": ("Loads that failed after a hit.", ()),
    "missed_handoffs": ("Requests whose prefill server's entries did not come in time.", ()),
    "bypassed_requests": ("Requests that neither load nor save.", ("reason",)),
    "resets": ("Pauses and sleeps, by whether the shared cache was kept.", ("cache",)),
    **{name: (STORE_COUNTERS[name], _PROCESS) for name in ("dropped_writes", "failed_writes")},
    **{f"tier_{name}": (meaning, _TIER) for name, meaning in TIER_COUNTERS.items()},
    "tier_calls": ("Calls made to the tier.", _TIER),
    "tier_seconds": ("Time spent in those calls.", _TIER),
}
_GAUGES: _Described = {
    "queued_bytes": ("Memory held by saves that are not yet written.", _PROCESS),
    "tier_available": ("1 unless the tier is being skipped.", _TIER),
    "tier_used_bytes": ("What the tier holds.", _TIER),
    "tier_size_bytes": ("The tier's bound, or 0 if it has none.", _TIER),
}
_HISTOGRAMS: _Described = {
    "load_seconds": ("From a load's order to its end, on each worker.", ()),
    "save_seconds": ("From a step's saves to when all tiers have them, on each worker.", ()),
}

Sample = tuple[str, tuple[str, ...], float]


@dataclass
class Stats(KVConnectorStats):
    """`data["samples"]` has each counter's increase, gauge's value and timing, as (name, labels, number)."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data.get("samples")

    def aggregate(self, other: "Stats") -> "Stats":
        merged: dict[tuple[str, tuple[str, ...]], float] = {}
        timings = []
        for name, labels, number in (*self.data.get("samples", ()), *other.data.get("samples", ())):
            if name in _HISTOGRAMS:
                timings.append((name, labels, number))
            else:
                before = merged.get((name, tuple(labels)), 0) if name in _COUNTERS else 0
                merged[name, tuple(labels)] = before + number
        return Stats({"samples": [*((*key, number) for key, number in merged.items()), *timings]})

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's periodic log line."""
        totals = Counter[str]()
        for name, _, number in self.data.get("samples", ()):
            totals[name] += number
        names = ("hit_tokens", "failed_loads", "tier_bytes_written", "tier_errors")
        return {f"kvcompress_{name}": totals[name] for name in names}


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

    def changes(
        self,
        stores: Sequence[StoreStats],
        counts: Mapping[str, int] = {},
        usage: Mapping[str, tuple[int, int]] = {},
        timings: Sequence[tuple[str, float]] = (),
    ) -> Stats | None:
        """A count's name may be followed by a colon and its label. `usage` is by tier."""
        totals = Counter[tuple[str, tuple[str, ...]]]()
        for name, labels, number in (sample for stats in stores for sample in self._totals(stats)):
            is_flag = name == "tier_available"
            totals[name, labels] = (
                min(totals.get((name, labels), 1), number) if is_flag else totals[name, labels] + number
            )
        for name, *label in (counted.split(":") for counted in counts):
            totals[name, tuple(label)] = counts[":".join([name, *label])]
        for tier, (used, size) in usage.items():
            totals["tier_used_bytes", (self._process, tier)], totals["tier_size_bytes", (self._process, tier)] = (
                used,
                size,
            )
        self._due = time.monotonic() + _INTERVAL
        samples: list[Sample] = [(name, (), seconds) for name, seconds in timings]
        for (name, labels), number in totals.items():
            if number != (before := self._sent.get((name, labels))):
                samples.append((name, labels, number - (before or 0) if name in _COUNTERS else number))
                self._sent[name, labels] = number
        return Stats({"samples": samples}) if samples else None

    def _totals(self, stats: StoreStats) -> Iterator[tuple[str, tuple[str, ...], Any]]:
        for name in ("dropped_writes", "failed_writes", "queued_bytes"):
            yield name, (self._process,), getattr(stats, name)
        for tier in stats.tiers:
            labels = self._process, tier.name
            yield from ((f"tier_{name}", labels, getattr(tier, name)) for name in TIER_COUNTERS)
            yield "tier_calls", labels, sum(latency.calls for latency in tier.latency.values())
            yield "tier_seconds", labels, sum(latency.seconds for latency in tier.latency.values())
            yield "tier_available", labels, int(tier.available)


class Metrics(KVConnectorPromMetrics):
    """In the front end. An idle engine reports nothing, so this watches the shared tiers itself."""

    def __init__(self, config: Any, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        kinds: tuple[tuple[Any, _Described, dict[str, Any]], ...] = (
            (self._counter_cls, _COUNTERS, {}),
            (self._gauge_cls, _GAUGES, {"multiprocess_mode": "mostrecent"}),
            (self._histogram_cls, _HISTOGRAMS, {"buckets": LATENCY_BOUNDS[2:]}),
        )
        self._metrics = {
            name: kind(f"vllm:kvcompress_{name}", meaning, labelnames=[*self._labelnames, *labels], **options)
            for kind, described, options in kinds
            for name, (meaning, labels) in described.items()
        }
        settings = Settings.of(config.kv_transfer_config.kv_connector_extra_config)
        tiers = guard_all(open_urls(settings.urls, parse_duration(settings.timeout)))
        processes = ["scheduler", *(f"worker{number}" for number in range(config.parallel_config.world_size))]
        series: dict[tuple[str, ...], list[tuple[str, ...]]] = {
            (): [()],
            ("cache",): [("kept",), ("apart",)],
            _PROCESS: [(process,) for process in processes],
            _TIER: [(process, tier.name) for process in processes for tier in tiers],
        }
        reasons = {"bypassed_requests": BYPASS_REASONS, "misses": MISS_REASONS}
        for name, (_, labels) in (_COUNTERS | _HISTOGRAMS).items():
            for engine in self.per_engine_labelvalues.values():
                for values in zip(reasons[name]) if name in reasons else series[labels]:
                    self._metrics[name].labels(*engine, *values)
        shared = [tier for tier in tiers if tier.persistent]
        threading.Thread(target=_watch, args=(weakref.ref(self), shared), name="kvcompress", daemon=True).start()

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, labels, number in transfer_stats_data.get("samples", ()):
            metric = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], *labels)
            (metric.inc if name in _COUNTERS else metric.set if name in _GAUGES else metric.observe)(number)


def _watch(reference: "weakref.ref[Metrics]", tiers: list[GuardedTier]) -> None:
    while tiers and (metrics := reference()):
        samples: list[Sample] = []
        for tier in tiers:
            tier.sizes(PROBE_KEYS)
            labels, (used, size) = (_FRONT_END, tier.name), tier.usage() or (0, 0)
            samples += [("tier_available", labels, int(tier.readable))]
            samples += [("tier_used_bytes", labels, used), ("tier_size_bytes", labels, size)]
        for engine in metrics.per_engine_labelvalues:
            metrics.observe({"samples": samples}, engine)
        del metrics
        time.sleep(_WATCH_INTERVAL)
    for tier in tiers:
        tier.close()

"""A store's statistics as Prometheus metrics."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvcompress.storage.stats import LATENCY_BOUNDS, MISS_REASONS, StoreStats

STORE_COUNTERS = {
    "requests": "Prefixes asked for.",
    "requested_tokens": "Tokens asked for.",
    "hit_tokens": "Tokens restored.",
    "dropped_writes": "Writes dropped because the queue was full.",
    "failed_writes": "Writes that could not be encoded.",
}
TIER_COUNTERS = {
    "hit_tokens": "Tokens restored from the tier.",
    "bytes_read": "Bytes read from the tier.",
    "bytes_written": "Bytes of entries written to the tier.",
    "raw_bytes_written": "The uncompressed size of the entries written.",
    "errors": "Failed calls and damaged entries.",
    "damaged": "Damaged entries found and removed.",
    "skipped": "Calls not made because the tier was failing.",
    "evictions": "Entries evicted by this process's writes.",
}
TIER_GAUGES = {"available": "1 unless the tier is being skipped.", "ratio": "Raw over stored bytes written."}


class StoreCollector(Collector):
    """Reads the statistics when it is scraped. It opens no port and sends nothing."""

    def __init__(self, stats: Callable[[], StoreStats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, meaning in STORE_COUNTERS.items():
            yield CounterMetricFamily(f"kvcompress_{name}", meaning, getattr(stats, name))
        misses = CounterMetricFamily("kvcompress_misses", "Prefixes not restored in full.", labels=["reason"])
        for reason in MISS_REASONS:
            misses.add_metric([reason], stats.misses.get(reason, 0))
        yield misses
        yield GaugeMetricFamily("kvcompress_queued_bytes", "Bytes waiting to be written.", stats.queued_bytes)

        for family_type, meanings in ((CounterMetricFamily, TIER_COUNTERS), (GaugeMetricFamily, TIER_GAUGES)):
            for name, meaning in meanings.items():
                family = family_type(f"kvcompress_tier_{name}", meaning, labels=["tier"])
                for tier in stats.tiers:
                    if (value := getattr(tier, name)) is not None:
                        family.add_metric([tier.name], value)
                yield family

        latencies = HistogramMetricFamily("kvcompress_tier_seconds", "Time per call.", labels=["tier", "call"])
        for tier in stats.tiers:
            for call, latency in tier.latency.items():
                buckets = zip([*map(str, LATENCY_BOUNDS), "+Inf"], accumulate(latency.buckets), strict=True)
                latencies.add_metric([tier.name, call], list(buckets), latency.seconds)
        yield latencies

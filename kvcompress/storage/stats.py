"""What a store has done since it was opened."""

import copy
import threading
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Counts = TypeVar("Counts")

LATENCY_BOUNDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)

# Why a request got fewer tokens than it asked for.
MISS_REASONS = {
    "new": "no stored prompt of this model, dtype and tenant begins as it does",
    "new_ending": "no stored prompt goes on as it does",
    "new_window": "no saved window lies in it; where all layers have one, a shared beginning needs save_every",
    "no_window": "a stored prompt shares more, but its sliding windows were not saved there",
    "no_state": "a stored prompt shares more, but its recurrent state was not saved there",
    "lost": "entries were damaged, or were evicted after the lookup",
    "tier_down": "a tier is failing",
    "no_profile": "a tier's profile cannot be had",
    "bypassed": "a restored cache cannot be used with the request's other inputs",
}


@dataclass
class Latency:
    """`buckets[i]` counts the calls that took up to `LATENCY_BOUNDS[i]` seconds; the last counts slower ones."""

    seconds: float = 0.0
    buckets: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))

    @property
    def calls(self) -> int:
        return sum(self.buckets)

    def add(self, seconds: float) -> None:
        self.seconds += seconds
        self.buckets[bisect_left(LATENCY_BOUNDS, seconds)] += 1


@dataclass
class TierStats:
    """One tier's counters and gauges."""

    name: str
    available: bool = True
    hit_tokens: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    raw_bytes_written: int = 0  # what `bytes_written` held, uncompressed
    errors: int = 0  # failed calls and damaged entries
    damaged: int = 0
    skipped: int = 0  # calls not made, because the tier was failing
    evictions: int = 0
    latency: dict[str, Latency] = field(default_factory=dict)  # by call: sizes, get, put and delete

    @property
    def ratio(self) -> float | None:
        return self.raw_bytes_written / self.bytes_written if self.bytes_written else None


@dataclass
class StoreStats:
    """A store's counters, with a `TierStats` for each tier."""

    requests: int = 0
    requested_tokens: int = 0
    hit_tokens: int = 0
    dropped_writes: int = 0  # for want of room in the queue
    failed_writes: int = 0  # such as NaN given to a lossy codec
    queued_bytes: int = 0
    tiers: list[TierStats] = field(default_factory=list)
    misses: dict[str, int] = field(default_factory=dict)  # requests, by their key in `MISS_REASONS`


class Tally(Generic[Counts]):
    """Counts that several threads change, inside `with lock`. Ctrl-C could leave a lock of our own making held."""

    def __init__(self, counts: Counts) -> None:
        self.counts, self.lock = counts, threading.Lock()

    def snapshot(self) -> Counts:
        with self.lock:
            return copy.deepcopy(self.counts)

"""Lookups for a scheduler, whose workers have the stores, the profile and the memory tiers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from kvcompress.core.files import PathLike
from kvcompress.core.memory import Value
from kvcompress.storage.backoff import Backoff
from kvcompress.storage.formats import Outline
from kvcompress.storage.guard import GuardedTier, guard_all
from kvcompress.storage.index.plan import LoadPlan
from kvcompress.storage.index.search import Search
from kvcompress.storage.keys import Chain
from kvcompress.storage.registry import open_urls
from kvcompress.storage.stats import StoreStats
from kvcompress.storage.tier import Item, Tier, Write
from kvcompress.storage.tiers.encrypted import unwrapped
from kvcompress.storage.tiers.memory import Changes

Held = TypeVar("Held")

# A bucket charges for each request and seldom changes, so it is asked about a chunk less and less often.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 3600
_MOST_REMEMBERED = 2**16


class Found(NamedTuple):
    tokens: int = 0  # can be loaded
    end: int = 0  # of the entries that hold those
    kept: int = 0  # the same in the last tier alone, which no promotion fills
    plan: LoadPlan | None = None
    miss: str | None = None  # a key of `MISS_REASONS`, unless it is all that was asked for


class _Mirror(Tier):
    """Has the keys that every worker's memory tier has. Of the values it has only the first worker's forks."""

    persistent = False

    def __init__(self, workers: int) -> None:
        self.held: list[dict[str, int]] = [{} for _ in range(workers)]
        self.forks: dict[str, bytes] = {}

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        first, *others = self.held
        return [first.get(key) if key in first and all(key in held for held in others) else None for key in keys]

    def get(self, keys: Sequence[str]) -> list[Value | None]:
        return [self.forks.get(key) for key in keys]

    def put(self, writes: Sequence[Write]) -> int:
        raise PermissionError("only its worker writes a memory tier")

    def delete(self, keys: Sequence[str]) -> None:
        raise PermissionError("only its worker writes a memory tier")

    def scan(self) -> Iterator[Item]:
        keys = list(self.held[0])
        return (Item(key, size, 0) for key, size in zip(keys, self.sizes(keys), strict=True) if size is not None)


class Finder:
    """`urls` are those of each of the `workers`' stores. An `outline` is that of their formats for one namespace."""

    def __init__(self, urls: Sequence[PathLike], workers: int, timeout: float) -> None:
        opened = open_urls(urls, timeout)
        self._mirrors = {place: _Mirror(workers) for place, found in enumerate(opened) if not found.tier.persistent}
        self.kinds = [type(unwrapped(found.tier)).__name__ for found in opened]
        self._tiers = guard_all(
            [found._replace(tier=self._mirrors.get(n, found.tier)) for n, found in enumerate(opened)]
        )
        self._answers: dict[tuple[int, str], tuple[bool, Backoff]] = {}  # by tier, and a set's first key

    @property
    def needs_reports(self) -> bool:
        return bool(self._mirrors)

    def report(self, worker: int, changes: Mapping[int, Changes]) -> None:
        """`changes` are by a memory tier's place among the URLs."""
        for place, (sizes, is_whole, forks) in changes.items():
            mirror = self._mirrors[place]
            mirror.held[worker] = _updated({} if is_whole else mirror.held[worker], sizes)
            if not worker:
                mirror.forks = _updated({} if is_whole else mirror.forks, dict(forks))

    @property
    def is_shared_tier_up(self) -> bool:
        """Whether another server's entries could arrive."""
        return any(tier.readable for tier in self._tiers if tier.number not in self._mirrors)

    def lookup(self, chain: Chain, outline: Outline, limit: int, whole_windows: bool = False) -> Found:
        last = self._tiers[-1]
        plan = Search(self._tiers, outline, chain, whole_windows).longest(limit)
        is_settled = not last.readable or all(replica.tier == last.number for replica in plan.replicas)
        if is_settled:  # what is borrowed is not kept under this prompt's keys
            kept = min((replica.chunk.start for replica in plan.replicas if replica.donor), default=plan.end)
        else:
            kept = Search([last], outline, chain, whole_windows).longest(limit, borrows=False).end
        miss = plan.why_short(outline.kinds) if all(tier.readable for tier in self._tiers) else "tier_down"
        return Found(plan.tokens, plan.end, kept, plan, miss if plan.tokens < limit else None)

    def holders(self, key_sets: Sequence[Sequence[str]]) -> list[set[int]]:
        """For each set of keys, the places of the tiers that have any of them."""
        held = [_holds(tier, key_sets) if tier.evicts else self._held_lately(tier, key_sets) for tier in self._tiers]
        return [{n for n, is_held in enumerate(by_tier) if is_held} for by_tier in zip(*held, strict=True)]

    def stats(self) -> StoreStats:
        return StoreStats(tiers=[tier.stats() for tier in self._tiers])

    def close(self) -> None:
        for tier in self._tiers:
            tier.close()

    def _held_lately(self, tier: GuardedTier, key_sets: Sequence[Sequence[str]]) -> list[bool]:
        if len(self._answers) > _MOST_REMEMBERED:
            self._answers.clear()
        known = [self._answers.get((tier.number, keys[0])) for keys in key_sets]
        due = [(keys, old) for keys, old in zip(key_sets, known, strict=True) if old is None or old[1].is_due]
        answers = _holds(tier, [keys for keys, _ in due])
        if not tier.readable:
            return [False] * len(key_sets)
        for (keys, old), is_held in zip(due, answers, strict=True):
            checks = old[1] if old and old[0] == is_held else Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
            checks.delay()
            self._answers[tier.number, keys[0]] = is_held, checks
        return [self._answers[tier.number, keys[0]][0] for keys in key_sets]


def _updated(held: dict[str, Held], changes: Mapping[str, Held | None]) -> dict[str, Held]:
    for key, value in changes.items():
        if value is None:
            held.pop(key, None)
        else:
            held[key] = value
    return held


def _holds(tier: GuardedTier, key_sets: Sequence[Sequence[str]]) -> list[bool]:
    keys = [key for key_set in key_sets for key in key_set]
    held = {key for key, size in zip(keys, tier.sizes(keys), strict=True) if size}
    return [not held.isdisjoint(key_set) for key_set in key_sets]

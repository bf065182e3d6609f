"""Loads a plan. Fetching and verifying run ahead of decoding, and whatever fails is looked for elsewhere."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, Protocol, cast

import torch

from kvcompress.codecs.base import Status
from kvcompress.codecs.frame_header import Frame
from kvcompress.core.errors import FormatError, UnsupportedError
from kvcompress.core.memory import Value
from kvcompress.core.threads import map_in_threads, thread_count
from kvcompress.runtime.stages import stage
from kvcompress.storage.entries import BARE, UNVERIFIED, VERIFIED, Packed, entry_of
from kvcompress.storage.formats import STATE, Chunk, Format, Formats
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.index.plan import LoadPlan, Replica, Wanted, needed_chunks
from kvcompress.storage.index.search import Search
from kvcompress.storage.keys import Chain

# A few batches, so that decoding starts early and round trips stay few. The host decodes small ones from its cache.
_BATCHES, _SMALLEST_BATCH, _LARGEST_FOR_HOST, _LARGEST_FOR_DEVICE = 4, 2**20, 2**23, 2**25
_FEWEST_THREADS, _MOST_THREADS = 2, 4
# Most of them only wait for a bucket's first byte, while the others keep the link busy.
_THREADS_FOR_A_BUCKET = 8


class Fetched(NamedTuple):
    """A replica's entries that were wanted, verified. `owners` has each frame's key.

    A donor's frames go on beyond the chunk, with another prompt's values, which a sink must not pass on.
    """

    replica: Replica
    format: Format
    keys: list[str]
    values: list[Value]
    notes: list[int]
    frames: list[Frame]
    owners: list[str]

    @property
    def raw_bytes(self) -> int:
        return sum(frame.layout.nbytes for frame in self.frames)

    def packed(self) -> Packed:
        return Packed(dict(zip(self.keys, self.values, strict=True)), self.notes, self.raw_bytes)

    def as_own(self, chain: Chain) -> "Fetched":
        """A donor's entries cut down to the chunk, under this prompt's keys."""
        chunk, found = self.replica.chunk, self.format
        names = dict(zip(found.keys(*self.replica.stored_as(chain)), found.keys(chain, chunk), strict=True))
        cut: dict[str, list[Frame]] = {names[key]: [] for key in self.keys}
        for key, frame in zip(self.owners, self.frames, strict=True):
            cut[names[key]] += found.cut([frame], chunk.end)
        values = [entry_of(key, frames) for key, frames in cut.items()]
        frames, owners = [f for ours in cut.values() for f in ours], [key for key, ours in cut.items() for _ in ours]
        return Fetched(self.replica._replace(donor=None), found, [*cut], values, [VERIFIED] * len(cut), frames, owners)


class Sink(Protocol):
    """Where the frames go."""

    @property
    def device(self) -> torch.device: ...

    def expect(self, tokens: int) -> None:
        """Called first, and again with no more tokens than before whenever entries have failed."""

    def take(self, batch: Sequence[Fetched]) -> list[Status]:
        """Gives a status for each frame."""


class Loader:
    """It fetches only the entries that hold something `wanted`. `promote` gets each batch's sound replicas."""

    def __init__(
        self,
        tiers: Sequence[GuardedTier],
        formats: Formats,
        chain: Chain,
        wanted: Wanted,
        promote: Callable[[list[Fetched]], None],
    ) -> None:
        self._tiers, self._formats, self._chain = tiers, formats, chain
        self._wanted, self._promote = wanted, promote
        self._places: dict[tuple[str, int], list[int]] = {}

    def fitted(self, plan: LoadPlan, limit: int) -> LoadPlan | None:
        """What another's plan offers up to `limit`, or None if it is not a plan for this store and prompt."""
        tokens = min(plan.tokens, limit)
        if not 0 < tokens <= plan.end <= self._chain.tokens or (STATE in self._formats.kinds and tokens != plan.end):
            return None
        by_chunk = {replica.chunk: replica for replica in plan.replicas if self._is_ours(replica)}
        end = min((chunk.end for chunk in by_chunk if chunk.end >= tokens), default=plan.end)
        chunks = needed_chunks(self._formats.kinds, tokens, end, self._wanted.whole_windows)
        if not by_chunk.keys() >= set(chunks):
            return None
        return LoadPlan(tokens, end, tuple(by_chunk[chunk] for chunk in chunks))

    def load(self, plan: LoadPlan, sink: Sink) -> LoadPlan:
        """Returns what the sink was really given."""
        taken: dict[Chunk, Replica] = {}
        unusable: list[tuple[Chunk, int, str]] = []
        while True:
            chunks = [replica.chunk for replica in plan.replicas if replica.chunk.end > self._wanted.start]
            sink.expect(plan.tokens)
            taken = {chunk: taken[chunk] for chunk in chunks if chunk in taken}  # the rest has left the sink
            wanted = [r for r in plan.replicas if r.chunk.end > self._wanted.start and r.chunk not in taken]
            batches = list(self._batches(wanted, sink.device))
            threads = min(max(thread_count(), _FEWEST_THREADS), _MOST_THREADS)
            if any(self._tiers[batch[0].tier].bundles for batch in batches):
                threads = _THREADS_FOR_A_BUCKET
            with closing(map_in_threads(self._fetch, batches, threads, ahead=threads)) as fetched:
                for batch in fetched:
                    taken |= {replica.chunk: replica for replica in self._deliver(batch, sink)}
            failed = [replica[:3] for replica in wanted if replica.chunk not in taken]
            if not failed:
                return plan._replace(replicas=tuple(taken[chunk] for chunk in chunks))
            unusable += failed
            search = Search(self._tiers, self._formats, self._chain, self._wanted.whole_windows, unusable)
            plan = search.longest(plan.tokens)

    def _is_ours(self, replica: Replica) -> bool:
        found = self._formats.readable.get(replica.tag)
        groups = found.groups.get(replica.chunk.kind, ()) if found else ()
        end, donor = replica.chunk.end, replica.donor
        if donor and not (0 < end <= self._chain.tokens and donor.shared == self._chain.name_at(end)):
            return False
        return 0 <= replica.tier < len(self._tiers) and 0 < len(groups) == len(replica.sizes)

    def _batches(self, replicas: list[Replica], device: torch.device) -> Iterator[list[Replica]]:
        """Each is from one tier. An arena has nothing to fetch, so it gives one batch."""
        largest = _LARGEST_FOR_HOST if device.type == "cpu" else _LARGEST_FOR_DEVICE
        target = min(max(sum([sum(replica.sizes) for replica in replicas]) / _BATCHES, _SMALLEST_BATCH), largest)
        for tier in self._tiers:
            batch, size = [], 0
            for replica in [replica for replica in replicas if replica.tier == tier.number]:
                batch.append(replica)
                size += sum(replica.sizes)
                if size >= target and not tier.arena:
                    yield batch
                    batch, size = [], 0
            if batch:
                yield batch

    def _wanted_places(self, found: Format, kind: int) -> list[int]:
        """Of the format's groups, those with a layer that is wanted."""
        if (found.tag, kind) not in self._places:
            layers = set(self._formats.shape.layers if self._wanted.layers is None else self._wanted.layers)
            places = [place for place, group in enumerate(found.groups[kind]) if not layers.isdisjoint(group)]
            self._places[found.tag, kind] = places
        return self._places[found.tag, kind]

    def _fetch(self, batch: list[Replica]) -> list[Fetched]:
        """Those that are whole and sound."""
        tier = self._tiers[batch[0].tier]
        jobs = []
        keys: list[str] = []
        sizes: list[int] = []
        for replica in batch:
            found = self._formats.readable[replica.tag]
            places = self._wanted_places(found, replica.chunk.kind)
            chain, chunk = replica.stored_as(self._chain)
            jobs.append((replica, chunk, found, places, slice(len(keys), len(keys) + len(places))))
            keys += map(found.keys(chain, chunk).__getitem__, places)
            sizes += map(replica.sizes.__getitem__, places)
        with stage("fetch"):
            # A writer of any other tier would hold the arena's room for as long as it lags.
            values, notes = tier.fetch(keys, sizes, self._tiers[0] if tier.number == 1 else None)

        sound = []
        faults: dict[str, Exception] = {}
        with stage("verify"):
            for replica, chunk, found, places, span in jobs:
                if min(notes[span], default=BARE) >= BARE:  # only a value that is there has a note
                    held = cast(list[memoryview], values[span])
                    frames = found.lone_frames(held, notes[span], chunk, places)
                    sound.append(Fetched(replica, found, keys[span], [*held], notes[span], frames, keys[span]))
                    continue
                ours = Fetched(replica, found, keys[span], [], [], [], [])
                for place, key, value, note in zip(places, ours.keys, values[span], notes[span], strict=True):
                    if value is None:
                        continue
                    try:
                        frames = found.open(key, value, chunk, place, note)
                    except (FormatError, UnsupportedError) as error:
                        faults[key] = error
                        continue
                    ours.values.append(value)
                    ours.notes.append(found.note_for(value, frames) if note == UNVERIFIED else note)
                    ours.frames.extend(frames)
                    ours.owners.extend([key] * len(frames))
                if len(ours.values) == len(places):
                    sound.append(ours)
        _report(tier, faults)
        return sound

    def _deliver(self, batch: list[Fetched], sink: Sink) -> list[Replica]:
        statuses = sink.take(batch) if batch else []
        if any(statuses):
            owners = [key for fetched in batch for key in fetched.owners]
            faults = {key: status for key, status in zip(owners, statuses, strict=True) if status}
            _report(self._tiers[batch[0].replica.tier], faults)
            batch = [fetched for fetched in batch if faults.keys().isdisjoint(fetched.keys)]
        # What an exact hit borrowed is saved again with the rest of its chunk. Decoded values never are.
        borrowed = [f.as_own(self._chain) for f in batch if f.replica.donor and f.replica.tier and f.format.lossy]
        if own := [fetched for fetched in batch if not fetched.replica.donor] + borrowed:
            self._promote(own)
        return [fetched.replica for fetched in batch]


def _report(tier: GuardedTier, faults: Mapping[str, Exception]) -> None:
    tier.remove_damaged({key: fault for key, fault in faults.items() if isinstance(fault, FormatError)})
    for key, fault in faults.items():
        if not isinstance(fault, FormatError):  # it may be a newer server's, so it stays
            tier.warn_once("newer", f"passing over the entry {key}, since {fault}")

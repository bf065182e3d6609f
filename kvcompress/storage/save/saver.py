"""Hands each slice of a cache, and each batch of a hit, to the writers of the tiers that should get it."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Literal

import torch

from kvcompress.codecs.frame_header import Frame
from kvcompress.codecs.raw import RawCodec
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import InputError
from kvcompress.core.layout import Layout
from kvcompress.core.progress import log
from kvcompress.core.view import DenseView
from kvcompress.storage.catalogue import Catalogue
from kvcompress.storage.entries import VERIFIED, Packed, entry_of
from kvcompress.storage.formats import Formats
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.keys import ENTRY_TOKENS, Chain, entry_start
from kvcompress.storage.load.loader import Fetched
from kvcompress.storage.save.part import Part
from kvcompress.storage.save.protection import protect_prefix
from kvcompress.storage.save.queue import WriteQueue
from kvcompress.storage.save.writer import Span, Writer
from kvcompress.storage.stats import StoreStats, Tally

WhenFull = Literal["wait", "drop", "overfill"]

# A large cache is queued in several slices, so that copying overlaps writing.
_SLICES_PER_QUEUE, _LARGEST_SLICE = 4, 2**28
# A protection holds no values, so a full queue takes it, unless the tier has long stopped moving.
_MOST_JOBS_AHEAD = 2**14


class Saver:
    def __init__(
        self, tiers: Sequence[GuardedTier], catalogue: Catalogue, queue_size: int, tally: Tally[StoreStats]
    ) -> None:
        self.queue_size = queue_size
        self._tally = tally
        self._writers = [Writer(tier, catalogue) for tier in tiers]
        self._queues = {w: WriteQueue(queue_size, self.note_failed_write, w.write_marks) for w in self._writers}

    @property
    def queued_bytes(self) -> int:
        """The queues share what they hold, so the longest is the measure."""
        return max(self._queues[writer].bytes for writer in self._writers)

    def save(
        self,
        formats: Formats,
        chain: Chain,
        layout: Layout,
        snapshot: Callable[[Layout], KVCache | None],
        tiers: Collection[int],
        when_full: WhenFull,
        *,
        borrowed: KVCache | None = None,
        owner: object = None,
        source: torch.device | None = None,
    ) -> bool:
        """Queues the cache for the `tiers` with these places. False if any tier's share was dropped.

        `snapshot` gives a slice's values, which never change, or None if it has no memory for them. `borrowed` has the
        values only until this returns. Raw entries are made straight from it, as they are themselves a copy.
        """
        codecs = {writer: formats.codec_of(writer.tier.number) for writer in self._writers}
        wanted = {w: formats.of(codec, layout.lossy) for w, codec in codecs.items() if codec and w.tier.number in tiers}
        gaps: dict[Writer, set[int]] = {writer: set() for writer in wanted}
        is_raw = borrowed is not None and all(isinstance(found.codec, RawCodec) for found in wanted.values())
        # A full arena has only its slack to write new entries into.
        slacks = [writer.tier.arena.slack // 2 for writer in wanted if is_raw and writer.tier.arena]
        size = min([slice_bytes(self.queue_size), *slacks])
        writers, in_place = list(wanted), DenseView(borrowed) if is_raw and borrowed else None
        for piece in slices(layout, size):
            with ExitStack() as rooms:
                needed = piece.nbytes + 4 * chain.tokens
                writers = self._with_room(writers, needed, when_full, rooms)
                if not writers:
                    break
                arena = writers[0].tier if len(writers) == 1 and writers[0].tier.arena else None
                make = partial(Part, formats=formats, chain=chain, wanted={wanted[w] for w in writers}, arena=arena)
                part = make(in_place, piece) if in_place else None
                if part and arena and when_full == "wait":  # it is written at once, so only what is new is copied
                    self._write_now(writers[0], part, gaps[writers[0]])
                    continue
                if part and part.is_predictable:
                    part.encode_all()
                elif (values := snapshot(piece)) is not None:
                    part = make(DenseView(values), values.layout, owner=owner, source=source)
                else:
                    self.note_dropped_write()
                    return False
                for writer in writers:
                    work = partial(writer.write, part, gaps[writer])
                    self._queues[writer].submit(work, part.size, Span(chain, piece.start, piece.end))
        return len(writers) == len(wanted)

    def promote(self, formats: Formats, chain: Chain, batch: list[Fetched]) -> None:
        """Copies the bytes into the tiers before the one that they came from."""
        source = batch[0].replica.tier
        if not source:
            return
        is_bare = self._writers[source].tier.arena is not None
        new = {fetched.replica.chunk: _sealed(fetched) if is_bare else fetched.packed() for fetched in batch}
        used = {fetched.format for fetched in batch}
        size = sum(packed.size for packed in new.values())
        span = Span(chain, entry_start(min(new).end), max(new).end)
        with ExitStack() as rooms:
            for writer in self._with_room(self._writers[:source], size, "drop", rooms):
                self._queues[writer].submit(partial(writer.add, formats, chain, new, used), lambda: size, span)

    def mark(self, formats: Formats, chain: Chain, end: int) -> None:
        """Marks go ahead of any queued job."""
        for writer, queue in self._queues.items():
            writer.mark(formats, chain, end)
            if len(queue) < 2:  # or else a job is yet to begin
                queue.submit_soon(lambda: None)

    def protect(self, formats: Formats, chain: Chain, tiers: Collection[int]) -> dict[int, int]:
        """Queues it behind these tiers' writes. In time, each tier that can protect adds its tokens to the result."""
        protected: dict[int, int] = {}

        def work(tier: GuardedTier) -> None:
            if (tokens := protect_prefix(tier, formats, chain)) is not None:
                protected[tier.number] = tokens

        for writer, queue in self._queues.items():
            if writer.tier.number not in tiers:
                continue
            if len(queue) < _MOST_JOBS_AHEAD:
                queue.submit(partial(work, writer.tier), lambda: 4 * chain.tokens)
            else:
                self.note_dropped_write()
        return protected

    def pending(self) -> dict[int, Iterator[Span]]:
        """By tier, what is queued now. The spans cost nothing until they are read."""
        return {writer.tier.number: queue.subjects() for writer, queue in self._queues.items()}

    def await_writes(self, tier: int, chain: Chain, tokens: int) -> None:
        """Waits for what the tier has queued of `chain` beyond `tokens`."""
        self._queues[self._writers[tier]].wait(only=lambda span: span.passes(chain, tokens))

    def wait_for_room(self) -> None:
        for writer in self._writers:
            self._queues[writer].wait_for_room()

    def flush(self, timeout: float | None = None) -> bool:
        began = time.monotonic()
        return all(
            self._queues[writer].wait(None if timeout is None else began + timeout - time.monotonic())
            for writer in self._writers
        )

    def note_dropped_write(self) -> None:
        with self._tally.lock:
            self._tally.counts.dropped_writes += 1

    def note_failed_write(self, error: Exception) -> None:
        with self._tally.lock:
            self._tally.counts.failed_writes += 1
            is_first = self._tally.counts.failed_writes == 1
        if is_first:
            log.warning("A cache was not stored: %s. More such failures are only counted.", error)

    def _with_room(self, writers: list[Writer], size: int, when_full: WhenFull, rooms: ExitStack) -> list[Writer]:
        wait, overfill = when_full == "wait", when_full == "overfill"
        ready = [w for w in writers if rooms.enter_context(self._queues[w].room(size, wait=wait, overfill=overfill))]
        if len(ready) < len(writers):
            self.note_dropped_write()
        return ready

    def _write_now(self, writer: Writer, part: Part, after_gap: set[int]) -> None:
        self._queues[writer].wait()
        try:
            writer.write(part, after_gap)
        except InputError as error:
            self.note_failed_write(error)


def slice_bytes(queue_size: int) -> int:
    return min(queue_size // _SLICES_PER_QUEUE, _LARGEST_SLICE)


def slices(layout: Layout, size: int) -> list[Layout]:
    """Parts of about `size` bytes that end where entries do."""
    step = max(size * layout.tokens // max(layout.nbytes, 1) // ENTRY_TOKENS, 1) * ENTRY_TOKENS
    cuts = {layout.start, *range(entry_start(layout.start + 1) + step, layout.end, step), layout.end}
    return [layout.select(start=start, end=end) for start, end in pairwise(sorted(cuts))]


def _sealed(fetched: Fetched) -> Packed:
    """An arena may hold payloads without their headers and checksums."""
    frames: dict[str, list[Frame]] = {}
    for key, frame in zip(fetched.owners, fetched.frames, strict=True):
        frames.setdefault(key, []).append(frame)
    values = {key: entry_of(key, ours) for key, ours in frames.items()}
    return Packed(values, [VERIFIED] * len(values), fetched.raw_bytes)

"""A slice of a cache on its way to the tiers. Each entry is encoded once, by the first writer that lacks it."""

import threading
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from kvcompress.codecs.base import Codec
from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.frame_header import pack_frame
from kvcompress.codecs.frames import encode_chunks, representation_of
from kvcompress.codecs.framewise import coding_threads
from kvcompress.codecs.packed import read_packed
from kvcompress.codecs.raw import RawCodec
from kvcompress.core.errors import InputError
from kvcompress.core.layout import Layout
from kvcompress.core.memory import Value, borrow
from kvcompress.core.streams import await_mark, mark_stream, side_stream
from kvcompress.core.threads import map_in_threads
from kvcompress.core.view import DenseView
from kvcompress.kernels import _native
from kvcompress.kernels.host_pages import HostPages
from kvcompress.runtime.stages import stage
from kvcompress.storage.entries import BARE, Packed, pack_entry
from kvcompress.storage.formats import FULL, STATE, Chunk, Format, Formats
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.index.plan import chunks_between
from kvcompress.storage.keys import Chain

# Before a raw payload, so that it need not be copied again to make an entry.
_HEADER_ROOM = 2048


class Draft(NamedTuple):
    """A chunk's frames from `start` on."""

    chunk: Chunk
    format: Format
    start: int


class _Job(NamedTuple):
    key: str
    layout: Layout
    codec: Codec


class Part:
    """`layout` is a selection from `values`, which never change.

    `wanted` has the formats of the tiers that get it. `arena` is the only such tier, if it is an arena: payloads are
    then written straight into it, without headers or checksums. If the values are still being copied from a `source`
    device, that must be queued on this thread's stream.
    """

    def __init__(
        self,
        values: DenseView,
        layout: Layout,
        formats: Formats,
        chain: Chain,
        wanted: Collection[Format],
        arena: GuardedTier | None = None,
        owner: object = None,
        source: torch.device | None = None,
    ) -> None:
        self.formats, self.chain, self.layout = formats, chain, layout
        self.firsts = _first_positions(layout, formats.shape)
        # Otherwise a writer may extend a short entry, and only it knows from where.
        self.is_predictable = not self.layout.lossy and all(
            chunk.start >= first for chunk, first in self._chunks() if chunk.kind != STATE
        )
        self._values: DenseView | None = values
        values.sliced_from = chain.tokens
        self._owner = owner  # a device's bound counts a snapshot for as long as this lives
        self._ready = mark_stream(source or values.device)
        self._arena = arena
        self._encoded: dict[Draft, Packed] = {}
        self._refused: dict[Format, str] = {}
        self._wanted = [Draft(chunk, found, chunk.start) for found in wanted for chunk, _ in self._chunks()]
        self._encoding: dict[Format, threading.Lock] = {}
        self._bytes = self.layout.nbytes + 4 * chain.tokens

    def size(self) -> int:
        return self._bytes

    def encode_all(self) -> None:
        """If it `is_predictable`, the values are not needed after this."""
        self.encoded(self._wanted)

    def encoded(self, drafts: Sequence[Draft]) -> list[Packed]:
        for found in dict.fromkeys(draft.format for draft in drafts):
            with self._encoding.setdefault(found, threading.Lock()):
                if found in self._refused:
                    raise InputError(self._refused[found])
                try:
                    self._encode([draft for draft in drafts if draft.format is found and draft not in self._encoded])
                except InputError as error:
                    self._refused[found] = str(error)
                    raise
        if self._values is not None and self.is_predictable and all(d in self._encoded for d in self._wanted):
            self._values = self._owner = None
            self._bytes = 4 * self.chain.tokens + sum(packed.size for packed in self._encoded.copy().values())
        return [self._encoded[draft] for draft in drafts]

    def _chunks(self) -> Iterator[tuple[Chunk, int]]:
        for kind, first in self.firsts.items():
            for chunk in chunks_between(kind, first, self.layout.end):
                yield chunk, first

    def _encode(self, drafts: list[Draft]) -> None:
        view = self._values
        if not drafts or view is None:
            return
        jobs = [
            _Job(key, found.layout(chunk, group, start, chunk.end, self.layout.lossy), found.codec_for(chunk))
            for chunk, found, start in drafts
            for key, group in zip(found.keys(self.chain, chunk), found.groups[chunk.kind], strict=True)
        ]
        if view.device.type == "cpu":
            await_mark(self._ready)
        with side_stream(view.device, self._ready):
            if view.device.type == "cpu" and all(type(job.codec) is RawCodec for job in jobs):
                entries = self._copy_raw(view, jobs)
            else:
                payloads = encode_chunks(view, [(job.layout, job.codec) for job in jobs])
                entries = [self._pack(job, payload) for job, payload in zip(jobs, payloads, strict=True)]
        at = 0
        for draft in drafts:
            ours = slice(at, at + len(draft.format.groups[draft.chunk.kind]))
            at = ours.stop
            by_key = {job.key: value for job, (value, _) in zip(jobs[ours], entries[ours], strict=True)}
            raw_bytes = sum(job.layout.nbytes for job in jobs[ours])
            self._encoded[draft] = Packed(by_key, [note for _, note in entries[ours]], raw_bytes)

    def _copy_raw(self, view: DenseView, jobs: list[_Job]) -> list[tuple[Value, int]]:
        """With one copy, straight into where each entry stays."""
        pages = HostPages(view)

        def copy(job: _Job) -> tuple[Value, int]:
            size = job.layout.nbytes
            with stage("encode on the host"):
                if self._arena:
                    (payload,) = self._arena.reserve([size])
                    read_packed(view, pages, job.layout, payload, is_read_next=False)
                    return payload.toreadonly(), BARE
                room = borrow(_HEADER_ROOM + size).data
                read_packed(view, pages, job.layout, room[_HEADER_ROOM:])
                return self._pack(job, [room[_HEADER_ROOM:]], room)

        threads = coding_threads(jobs[0].codec, view.device, self.layout.nbytes)
        return list(map_in_threads(copy, jobs, threads, ahead=len(jobs)))

    def _pack(self, job: _Job, payload: list[Buffer], room: memoryview | None = None) -> tuple[Value, int]:
        """An entry of one frame, and its note."""
        size = sum(map(len, payload))
        with stage("pack"):
            if self._arena:
                (joined,) = self._arena.reserve([size])
                _native.join_into(payload, joined)
                return joined.toreadonly(), BARE
            frame = pack_frame(representation_of(job.codec, self.layout.lossy), job.layout, *payload)
            value = pack_entry(job.key, [frame], room)
            return value, BARE + len(value) - size


def _first_positions(layout: Layout, shape: Layout) -> dict[int, int]:
    """For each kind of layer that `layout` holds, the position from which all of those layers do."""
    firsts: dict[int, int] = {}
    for index, layer in layout.layers.items():
        if layer.tensors:
            kind = shape.layers[index].window or FULL
            firsts[kind] = max(firsts.get(kind, 0), layout.positions(index).start)
        if layer.states:
            firsts[STATE] = 0
    return firsts

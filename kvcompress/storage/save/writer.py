"""All that is written to one tier: new entries, promoted ones, and marks of use."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from kvcompress.codecs.frame_header import Frame
from kvcompress.core.errors import FormatError, InputError, ProfileError, UnsupportedError
from kvcompress.core.memory import Value
from kvcompress.runtime.stages import stage
from kvcompress.storage.catalogue import Catalogue
from kvcompress.storage.entries import MARKER_VALUE, VERIFIED, Packed, entry_of
from kvcompress.storage.formats import FULL, STATE, Chunk, Format, Formats
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.index.forks import fork_key, fork_to, walk
from kvcompress.storage.index.markers import marker_keys
from kvcompress.storage.index.plan import Replica, chunks_between, first_needed
from kvcompress.storage.index.search import locate, locate_donor, possible_ends
from kvcompress.storage.keys import ENTRY_TOKENS, FORK_TOKENS, Chain, entry_start
from kvcompress.storage.save.part import Draft, Part

_MOST_MARKS = 1024
# A write marks its whole prefix if that is at most so many times as long, or has just grown by an eighth or so.
_LONGEST_MARKED, _MARKS_PER_DOUBLING = 16, 8


class Span(NamedTuple):
    """The positions that a job writes."""

    chain: Chain
    start: int
    end: int

    def passes(self, chain: Chain, tokens: int) -> bool:
        """Whether it has positions of `chain` after `tokens` that a hit could take."""
        end = min((max(self.start, tokens) // FORK_TOKENS + 1) * FORK_TOKENS, self.end)
        return end > tokens and self.chain.agrees_with(chain, end)


class Writer:
    def __init__(self, tier: GuardedTier, catalogue: Catalogue) -> None:
        self.tier, self._catalogue = tier, catalogue
        self._marks: dict[bytes, tuple[Formats, Span]] = {}  # by prefix, the latest hit last

    def mark(self, formats: Formats, chain: Chain, end: int) -> None:
        """Notes a hit. `write_marks` writes all that are waiting together."""
        if not self.tier.evicts:
            return
        prefix = chain.hash_at(end)
        self._marks.pop(prefix, None)
        if len(self._marks) < _MOST_MARKS:
            self._marks[prefix] = formats, Span(chain, 0, end)

    def write_marks(self) -> None:
        keys: dict[str, None] = {}
        hits = [hit for prefix in list(self._marks) if (hit := self._marks.pop(prefix, None))]
        for formats, span in reversed(hits):
            held = self._held(formats, span, formats.accepted)
            keys |= dict.fromkeys(_writes(formats, span.chain, held, {}, {}))
            keys |= dict.fromkeys(self._way_to(formats, span, {replica.chunk for replica in held}))
        self.tier.put(list(keys.items()))

    def _way_to(self, formats: Formats, hit: Span, own: Collection[Chunk]) -> list[str]:
        """The entries that a hit's last chunk borrowed, and then the forks on its way, which the next prompt needs."""
        start = entry_start(hit.end)
        forks = list(walk(self.tier, hit.chain, start, hit.end)) if hit.end % ENTRY_TOKENS else []
        kinds = [kind for kind in formats.kinds if kind != STATE and (hit.end, kind) not in own]
        return [
            key
            for fork in forks[-1:]
            for kind in kinds
            for replica in locate_donor(self.tier, hit.chain, fork, kind, formats.accepted)
            for key in formats.by_tag[replica.tag].keys(*replica.stored_as(hit.chain))
        ] + [fork_key(hit.chain, fork.at) for fork in forks]

    def write(self, part: Part, after_gap: set[int]) -> None:
        """Stores what the tier lacks of a part.

        `after_gap` has the kinds of which it lacked an earlier chunk of the same cache. The rest was then computed
        anew, and what lies there may be damaged too, so it is all written again.
        """
        formats, layout, codec = part.formats, part.layout, part.formats.codec_of(self.tier.number)
        if codec is None or not self.tier.writable:
            self.tier.count(skipped=1)
            return
        if self.tier.persistent:
            self._catalogue.publish(self.tier, part.chain.namespace, codec.profile)
        own = formats.of(codec, layout.lossy)
        seen = list(dict.fromkeys([*formats.accepted, own]))
        # Exact values are worth the tier's own format. Lossy ones add nothing to what any reader here would accept.
        sufficient = seen if layout.lossy else [own]
        # A short entry of an older format is extended too: its tokens may not be in the part.
        extensible = list(dict.fromkeys([*sufficient, formats.of(codec, layout.lossy, version=1)]))
        held = self._to_mark(formats, Span(part.chain, layout.start, layout.end), seen)
        if not self.tier.writable:
            return
        present = {replica.chunk for replica in held if formats.by_tag[replica.tag] in sufficient}

        drafts: dict[Draft, list[list[Frame]]] = {}  # with the frames before each group's new one
        is_unusable = False
        for kind, first in part.firsts.items():
            for chunk in chunks_between(kind, first, layout.end):
                if chunk in present and kind not in after_gap:
                    continue
                may_extend = kind != STATE and kind not in after_gap and (layout.lossy or first > chunk.start)
                base = self._longest_base(part, chunk, first, extensible) if may_extend else None
                if base or first <= chunk.start:
                    draft, old = base or (Draft(chunk, own, chunk.start), [])
                    drafts[draft] = old
                    after_gap.add(kind)
                elif first > layout.start:
                    is_unusable |= chunk.end > first_needed(kind, part.chain.tokens)
        try:
            encoded = part.encoded(list(drafts))
        except ProfileError as error:
            self._catalogue.note_unusable(formats.profile, error)
            raise
        new = {
            draft.chunk: _extended(draft, old, packed) if old else packed
            for (draft, old), packed in zip(drafts.items(), encoded, strict=True)
        }
        with stage("write"):
            self._commit(formats, part.chain, held, new)
        if is_unusable:
            raise InputError(
                f"a sliding-window layer must hold its tokens from the last multiple of {ENTRY_TOKENS} before its "
                "window, as it does in a cache from `extract`"
            )

    def add(self, formats: Formats, chain: Chain, new: Mapping[Chunk, Packed], used: Iterable[Format]) -> None:
        """Stores entries that are already packed, in the formats `used`."""
        for profile in {found.codec.profile for found in used} if self.tier.persistent else ():
            self._catalogue.publish(self.tier, chain.namespace, profile)
        span = Span(chain, entry_start(min(new).end), max(new).end)
        self._commit(formats, chain, self._to_mark(formats, span, formats.accepted), new)

    def _to_mark(self, formats: Formats, span: Span, seen: Sequence[Format]) -> list[Replica]:
        """What the tier has of the span, and now and then of all before it: each time would cost the parts' square.

        Until it is marked again, the chunk where that was last done is the prefix's first to be evicted.
        """
        if not self.tier.evicts:
            return self._held(formats, span, seen)
        stride = max((1 << span.end.bit_length() - 1) // _MARKS_PER_DOUBLING, ENTRY_TOKENS)
        last_marked = span.start - span.start % stride
        if span.end - last_marked < stride and span.end > _LONGEST_MARKED * (span.end - span.start):
            anchors = {Chunk(last_marked, FULL), Chunk(entry_start(span.start + 1), FULL)}
            if FULL not in formats.kinds or anchors == {r.chunk for r in self._locate(span.chain, anchors, seen)}:
                return self._held(formats, span, seen)
        return self._held(formats, span._replace(start=0), seen)

    def _held(self, formats: Formats, span: Span, seen: Sequence[Format]) -> list[Replica]:
        chunks = [chunk for kind in formats.kinds for chunk in chunks_between(kind, span.start, span.end)]
        return self._locate(span.chain, chunks, seen)

    def _locate(self, chain: Chain, chunks: Iterable[Chunk], seen: Sequence[Format]) -> list[Replica]:
        return locate(self.tier, chain, [(chunk, found) for chunk in chunks for found in seen])

    def _commit(self, formats: Formats, chain: Chain, held: list[Replica], new: Mapping[Chunk, Packed]) -> None:
        writes = _writes(formats, chain, held, new, self._forks(formats, chain, new))
        ends = {chunk.end for chunk in (*new, *(replica.chunk for replica in held))}
        markers = list({key for end in ends for key in marker_keys(chain, formats.kinds, end)})
        # Where use renews nothing, an old marker would expire before the new entry that needs it.
        sizes = [None] * len(markers) if new and not self.tier.evicts else self.tier.current_sizes(markers)
        writes |= {key: MARKER_VALUE for key, size in zip(markers, sizes, strict=True) if not size}
        notes = {key: note for packed in new.values() for key, note in zip(packed.values, packed.notes, strict=True)}
        self.tier.put(list(writes.items()), sum(packed.raw_bytes for packed in new.values()), notes)

    def _forks(self, formats: Formats, chain: Chain, new: Iterable[Chunk]) -> dict[Chunk, dict[str, bytes]]:
        """One for each position where new entries end. Only the first can begin as another prompt's do."""
        by_end = {chunk.end: chunk for chunk in sorted(new) if chunk.kind != STATE}
        forks: dict[Chunk, dict[str, bytes]] = {}
        for chunk in by_end.values():
            at = chunk.start + FORK_TOKENS
            for fork in () if forks else walk(self.tier, chain, chunk.start, chunk.end):
                if not locate_donor(self.tier, chain, fork, chunk.kind, formats.accepted):
                    break
                at = fork.shared + FORK_TOKENS
            forks[chunk] = fork_to(chain, at, chunk.end)
        return forks

    def _longest_base(
        self, part: Part, chunk: Chunk, first: int, extensible: Sequence[Format]
    ) -> tuple[Draft, list[list[Frame]]] | None:
        """A short entry to extend, or the beginning of another prompt's: what to add to it, and its frames by group."""
        chain, ends = part.chain, range(max(chunk.start + 1, first), chunk.end)
        if not ends:
            return None
        bases = locate(
            self.tier, chain, possible_ends(self.tier, chain, part.formats.kinds, chunk.kind, ends, extensible)
        )
        longest = bases[0].chunk.end if bases else ends.start - 1
        for fork in walk(self.tier, chain, chunk.start, chunk.end):
            if fork.shared > longest:
                bases = locate_donor(self.tier, chain, fork, chunk.kind, extensible) + bases
        for replica in bases:
            found, end = part.formats.by_tag[replica.tag], min(replica.chunk.end, ends[-1])
            if frames := self._frames_of(replica, found, chain, end):
                return Draft(chunk, part.formats.of(found.codec, part.layout.lossy), end), frames
        return None

    def _frames_of(self, replica: Replica, found: Format, chain: Chain, end: int) -> list[list[Frame]] | None:
        chain, chunk = replica.stored_as(chain)
        keys = found.keys(chain, chunk)
        frames = []
        for place, (key, value, note) in enumerate(zip(keys, *self.tier.fetch(keys, replica.sizes), strict=True)):
            try:
                if value is not None:
                    frames.append(found.cut(found.open(key, value, chunk, place, note), end))
            except FormatError as error:
                self.tier.remove_damaged({key: error})
            except UnsupportedError:
                return None
        return frames if len(frames) == len(keys) else None


def _writes(
    formats: Formats,
    chain: Chain,
    held: Sequence[Replica],
    new: Mapping[Chunk, Packed],
    forks: Mapping[Chunk, Mapping[str, bytes]],
) -> dict[str, Value | None]:
    """In order of position, so that the prefix's end is evicted first: its fork, its entries, and then its markers."""
    by_chunk: dict[Chunk, dict[str, Value | None]] = {}
    for replica in held:
        keys = formats.by_tag[replica.tag].keys(chain, replica.chunk)
        by_chunk.setdefault(replica.chunk, {}).update(dict.fromkeys(keys))
    for chunk, packed in new.items():
        by_chunk.setdefault(chunk, {}).update(packed.values)
    writes: dict[str, Value | None] = {}
    for chunk in sorted(by_chunk):
        writes |= dict.fromkeys(marker_keys(chain, formats.kinds, chunk.end))
        writes |= by_chunk[chunk]
        writes |= forks.get(chunk, {})
    return writes


def _extended(draft: Draft, old: list[list[Frame]], added: Packed) -> Packed:
    chunk, found, start = draft
    values = {}
    raw_bytes = added.raw_bytes
    for group, (key, value), note, frames in zip(
        found.groups[chunk.kind], added.values.items(), added.notes, old, strict=True
    ):
        last = found.lone_frame(value, found.layout(chunk, group, start, chunk.end), note)
        values[key] = entry_of(key, [*frames, last])
        raw_bytes += sum(frame.layout.nbytes for frame in frames)
    return Packed(values, [VERIFIED] * len(values), raw_bytes)

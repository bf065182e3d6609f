"""What a lookup finds and a load uses."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvcompress.storage.formats import STATE, Chunk
from kvcompress.storage.keys import ENTRY_TOKENS, Chain, entry_start


class Donor(NamedTuple):
    """Another prompt's entries, which begin with a chunk of ours and go on otherwise."""

    end: int
    name: bytes  # that prompt's hash there
    shared: bytes  # both prompts' hash at the end of our chunk


class Replica(NamedTuple):
    """A chunk whose every entry is in one tier, in the format that has this `tag`."""

    chunk: Chunk
    tier: int  # its place among the store's URLs
    tag: str
    sizes: tuple[int, ...]  # of the entries, by group; in a tier that bundles, maybe those of an earlier chunk
    donor: Donor | None = None

    def stored_as(self, chain: Chain) -> tuple[Chain, Chunk]:
        """What its keys are made from."""
        if self.donor is None:
            return chain, self.chunk
        return chain.grafted(self.donor.end, self.donor.name), self.chunk._replace(end=self.donor.end)


class LoadPlan(NamedTuple):
    """`tokens` can be restored from `replicas`, whose last ones end at `end`.

    It is plain data, for any store with the same URLs. A load makes the keys from its own token ids, and checks what is
    borrowed from another prompt against those. So a stale or foreign plan costs a new search, never a wrong cache.
    """

    tokens: int = 0
    end: int = 0
    replicas: tuple[Replica, ...] = ()
    stranded: int = 0  # a stored prompt shares so many tokens, more than `tokens`, but not a window or state there

    def why_short(self, kinds: Sequence[int]) -> str:
        """A key of `MISS_REASONS`, for a model whose chunks are of these kinds."""
        if self.stranded:
            return "no_state" if STATE in kinds else "no_window"
        return "new_ending" if self.tokens else "new_window" if min(kinds) > 0 else "new"


class Wanted(NamedTuple):
    """What a reader wants of a prefix, if not just what the next token needs of every layer."""

    layers: Collection[int] | None = None
    start: int = 0  # it has the positions before this already
    whole_windows: bool = False  # sliding-window layers too must be there from position 0


def chunks_between(kind: int, start: int, end: int) -> list[Chunk]:
    """The chunks of a prefix of `end` tokens that hold any position from `start` on."""
    if kind == STATE or start >= end:
        return [Chunk(end, kind)] if kind == STATE and end else []
    return [Chunk(cut, kind) for cut in (*range(entry_start(start + 1) + ENTRY_TOKENS, end, ENTRY_TOKENS), end)]


def first_needed(kind: int, tokens: int) -> int:
    """A window's entries are read whole, and with a token to spare, so that the last can be computed again."""
    return entry_start(max(tokens - kind, 0) + 1) if kind > 0 else 0


def needed_chunks(kinds: Sequence[int], tokens: int, end: int, whole_windows: bool) -> list[Chunk]:
    """To restore `tokens` from entries that end at `end`, in order of position."""
    return sorted(
        chunk
        for kind in kinds
        for chunk in chunks_between(kind, 0 if whole_windows else first_needed(kind, tokens), end)
    )

"""Finds the longest stored prefix, in a few calls to each tier however long the prompt is."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from kvcompress.storage.formats import FULL, STATE, Format, Formats, Piece
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.keys import ENTRY_TOKENS, Chain, entry_start


class Copy(NamedTuple):
    """A piece whose every entry is in one tier."""

    piece: Piece
    tier: GuardedTier
    format: Format
    size: int


class Match(NamedTuple):
    """`tokens` can be restored from `copies`, whose last ones end at `end`."""

    tokens: int
    end: int
    copies: list[Copy]


class Wanted(NamedTuple):
    """What a reader wants of a prefix, if not just what the next token needs of every layer."""

    layers: Collection[int] | None = None
    start: int = 0  # it has the positions before this already
    whole_windows: bool = False  # sliding-window layers too must be there from position 0


EVERYTHING = Wanted()


def locate(tier: GuardedTier, chain: Chain, pieces: Iterable[Piece], formats: Sequence[Format]) -> list[Copy]:
    """In the order of `pieces`, then of `formats`. Only where the first group is found are the others looked for."""
    wanted = [(piece, found) for piece in pieces for found in formats]
    firsts = tier.sizes([found.key(chain, piece, found.groups[piece.kind][0]) for piece, found in wanted])
    begun = [(*pair, size) for pair, size in zip(wanted, firsts, strict=True) if size is not None]
    others = iter(tier.sizes([key for piece, found, _ in begun for key in found.keys(chain, piece)[1:]]))
    copies = []
    for piece, found, first in begun:
        sizes = [first, *(next(others) for _ in found.groups[piece.kind][1:])]
        if None not in sizes:
            copies.append(Copy(piece, tier, found, sum(filter(None, sizes))))
    return copies


def pieces_between(kind: int, start: int, end: int) -> list[Piece]:
    """The pieces of a prefix of `end` tokens that hold any position from `start` on."""
    if kind == STATE or start >= end:
        return [Piece(end, kind)] if kind == STATE and end else []
    return [Piece(cut, kind) for cut in (*range(entry_start(start + 1) + ENTRY_TOKENS, end, ENTRY_TOKENS), end)]


def first_needed(kind: int, tokens: int) -> int:
    """A window's entries are read whole, and with a token to spare, so that the last can be computed again."""
    return entry_start(max(tokens - kind, 0) + 1) if kind > 0 else 0


class Matcher:
    """One search. Each piece is taken from the first tier that has it, in the best accepted format there."""

    def __init__(
        self,
        tiers: Sequence[GuardedTier],
        formats: Formats,
        chain: Chain,
        unusable: Collection[Copy] = (),
        whole_windows: bool = False,
    ) -> None:
        self._tiers, self._formats, self._chain, self._whole_windows = tiers, formats, chain, whole_windows
        self._unusable = {copy[:3] for copy in unusable}
        self._found: dict[Piece, Copy] = {}

    def longest(self, limit: int) -> Match:
        """At most `limit` tokens. An entry that passes the limit is cut short, which state cannot be."""
        kinds, self._limit = self._formats.kinds, limit
        reach = min(self._chain.tokens, limit if STATE in kinds else entry_start(limit) + ENTRY_TOKENS)
        self._find(piece for kind in kinds for piece in _full_pieces(kind, reach))
        if FULL in kinds:
            missing = (piece for piece in _full_pieces(FULL, reach) if piece not in self._found)
            reach = next((piece.end - 1 for piece in missing), reach)

        for stretch in _stretches(reach):
            ends = [end for end in stretch if self._has_full_pieces(end)]
            short = [end for end in ends if end % ENTRY_TOKENS]
            self._find((Piece(end, kinds[0]) for end in short), only_longest=len(kinds) == 1)
            self._find(Piece(end, kind) for end in short if Piece(end, kinds[0]) in self._found for kind in kinds[1:])
            for end in ends:
                if all(Piece(end, kind) in self._found for kind in kinds):
                    return Match(min(end, limit), end, [self._found[piece] for piece in sorted(self._needed(end))])
        return Match(0, 0, [])

    def _first_needed(self, kind: int, end: int) -> int:
        return 0 if self._whole_windows else first_needed(kind, min(end, self._limit))

    def _needed(self, end: int) -> Iterator[Piece]:
        for kind in self._formats.kinds:
            yield from pieces_between(kind, self._first_needed(kind, end), end)

    def _has_full_pieces(self, end: int) -> bool:
        """For the layers with windows. Those of the others are known to be there."""
        return all(
            piece in self._found
            for kind in self._formats.kinds
            if kind > 0
            for piece in pieces_between(kind, self._first_needed(kind, end), end)[:-1]
        )

    def _find(self, pieces: Iterable[Piece], only_longest: bool = False) -> None:
        wanted = list(pieces)
        for tier in self._tiers:
            for copy in locate(tier, self._chain, wanted, self._formats.accepted):
                if copy[:3] not in self._unusable:
                    self._found.setdefault(copy.piece, copy)
            longest = max((piece.end for piece in wanted if piece in self._found), default=0) if only_longest else 0
            enough = longest >= self._limit
            wanted = [piece for piece in wanted if piece not in self._found and piece.end > longest and not enough]


def _full_pieces(kind: int, reach: int) -> list[Piece]:
    return [Piece(end, kind) for end in range(ENTRY_TOKENS, reach + 1, ENTRY_TOKENS)]


def _stretches(reach: int) -> Iterator[range]:
    """The ends to try, longest first. Without windows or state, the first stretch always settles it."""
    low, step = reach // ENTRY_TOKENS * ENTRY_TOKENS, ENTRY_TOKENS
    while reach > 0:
        yield range(reach, max(low - 1, 0), -1)
        reach, low, step = low - 1, low - step, step * 4

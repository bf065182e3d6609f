"""Forks lead a prompt to another prompt's entry that begins as its own would.

A fork is keyed by a prefix that ends at a multiple of 32, and names one entry that has that prefix. A new entry gets
one, at the first such position where no stored entry agrees with it. So a chunk's forks form a tree.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kvcompress.core.errors import FormatError, UnsupportedError
from kvcompress.storage.entries import open_fork, pack_fork
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.index.plan import Donor
from kvcompress.storage.keys import ENTRY_TOKENS, FORK_SUFFIX, FORK_TOKENS, Chain


class Fork(NamedTuple):
    at: int
    shared: int  # how far the prompt agrees with the donor
    donor: Donor


def walk(tier: GuardedTier, chain: Chain, start: int, stop: int) -> Iterator[Fork]:
    """The forks on the prompt's way from a chunk's `start` to at most `stop`. Each shares more than the last."""
    last, at = min(stop, start + ENTRY_TOKENS - 1), start + FORK_TOKENS
    while at <= last and (value := tier.peek(key := fork_key(chain, at))) is not None:
        try:
            end, names = open_fork(key, value)
        except (FormatError, UnsupportedError):  # the next writer replaces it
            return
        theirs = dict(zip(_positions(at, end), names, strict=False))
        if not at <= end <= start + ENTRY_TOKENS or end not in theirs:
            return
        shared = at
        while shared + FORK_TOKENS <= last and theirs.get(shared + FORK_TOKENS) == chain.name_at(shared + FORK_TOKENS):
            shared += FORK_TOKENS
        yield Fork(at, shared, Donor(end, theirs[end], chain.name_at(shared)))
        at = shared + FORK_TOKENS


def fork_to(chain: Chain, at: int, end: int) -> dict[str, bytes]:
    """What to write for the prompt's entries that end at `end`. Nothing, if they do not pass or reach `at`."""
    if at > end or at % ENTRY_TOKENS == 0:
        return {}
    key = fork_key(chain, at)
    return {key: pack_fork(key, end, [chain.name_at(position) for position in _positions(at, end)])}


def fork_key(chain: Chain, at: int) -> str:
    return chain.stem(at) + FORK_SUFFIX


def _positions(at: int, end: int) -> list[int]:
    return [*range(at, min(end, at + ENTRY_TOKENS), FORK_TOKENS), end]

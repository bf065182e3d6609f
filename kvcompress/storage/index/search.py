"""Finds the longest stored prefix, in a few calls to each tier however long the prompt is."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from math import isqrt

from kvcompress.storage.formats import FULL, STATE, Chunk, Formats, Naming, Outline
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.index.forks import Fork, walk
from kvcompress.storage.index.markers import marked_ends
from kvcompress.storage.index.plan import LoadPlan, Replica, chunks_between, first_needed, needed_chunks
from kvcompress.storage.keys import ENTRY_TOKENS, FORK_TOKENS, Chain, entry_start

Question = tuple[Chunk, Naming]

_SHORTEST_STRIDE = 8


def locate(tier: GuardedTier, chain: Chain, questions: Sequence[Question]) -> list[Replica]:
    """In the order asked. Only where a chunk's first group is found are the others looked for."""
    if tier.bundles:
        return _locate_at_once(tier, chain, questions)
    firsts = tier.sizes([naming.key(chain, chunk) for chunk, naming in questions])
    begun = [(*question, size) for question, size in zip(questions, firsts, strict=True) if size is not None]
    others = tier.sizes([key for chunk, naming, _ in begun for key in naming.keys(chain, chunk)[1:]])
    replicas, at = [], 0
    for chunk, naming, first in begun:
        count = len(naming.groups[chunk.kind]) - 1
        sizes = (first, *others[at : at + count])
        at += count
        if None not in sizes:
            replicas.append(Replica(chunk, tier.number, naming.tag, sizes))  # type: ignore[arg-type]
    return replicas


def _locate_at_once(tier: GuardedTier, chain: Chain, questions: Sequence[Question]) -> list[Replica]:
    """The other groups cost no more requests."""
    answers = iter(tier.sizes([key for chunk, naming in questions for key in naming.keys(chain, chunk)]))
    replicas = []
    for chunk, naming in questions:
        sizes = tuple(islice(answers, len(naming.groups[chunk.kind])))
        if None not in sizes:
            replicas.append(Replica(chunk, tier.number, naming.tag, sizes))  # type: ignore[arg-type]
    return replicas


def locate_donor(tier: GuardedTier, chain: Chain, fork: Fork, kind: int, namings: Sequence[Naming]) -> list[Replica]:
    """Of the chunk that the prompt shares with the fork's entries."""
    theirs, chunk = chain.grafted(fork.donor.end, fork.donor.name), Chunk(fork.donor.end, kind)
    found = locate(tier, theirs, [(chunk, naming) for naming in namings])
    return [replica._replace(chunk=Chunk(fork.shared, kind), donor=fork.donor) for replica in found]


def possible_ends(
    tier: GuardedTier, chain: Chain, kinds: Sequence[int], kind: int, ends: range, namings: Sequence[Naming]
) -> list[Question]:
    """What to ask to find every chunk of this kind that has one of these `ends`. The longest come first."""
    marked, has_unmarked = marked_ends(tier, chain, kinds, ends)
    likely = {
        *marked,
        *(range(ends.start + -ends.start % ENTRY_TOKENS, ends.stop, ENTRY_TOKENS) if FULL in kinds else ()),
    }
    return [
        (Chunk(end, kind), naming)
        for end in (reversed(ends) if has_unmarked else sorted(likely, reverse=True))
        for naming in namings
        if end in likely or naming.may_be_unmarked
    ]


class Search:
    """For one prompt. `unusable` holds the chunk, tier and tag of replicas that have failed."""

    def __init__(
        self,
        tiers: Sequence[GuardedTier],
        formats: Formats | Outline,
        chain: Chain,
        whole_windows: bool = False,
        unusable: Collection[tuple[Chunk, int, str]] = (),
    ) -> None:
        self._tiers, self._chain = tiers, chain
        self._kinds = formats.kinds
        self._namings: Sequence[Naming] = formats.accepted
        self._whole_windows = whole_windows
        self._unusable, self._asked = set(unusable), set(unusable)
        self._found: dict[Chunk, Replica] = {}

    def longest(self, limit: int, borrows: bool = True) -> LoadPlan:
        """At most `limit` tokens. An entry that passes the limit is cut short, which state cannot be.

        With `borrows`, so is another prompt's, where the two diverge.
        """
        if limit <= 0:
            return LoadPlan()
        reach = min(self._chain.tokens, limit if STATE in self._kinds else entry_start(limit) + ENTRY_TOKENS)
        for kind in self._kinds:
            if kind == FULL or (kind > 0 and self._whole_windows):
                missing = self._first_missing(chunks_between(kind, 0, reach - reach % ENTRY_TOKENS))
                reach = missing.end - 1 if missing else reach
        plan = self._longest_own(limit, reach)
        if not borrows or plan.tokens == limit:
            return plan
        if FULL not in self._kinds and not self._whole_windows:
            reach = max((chunk.end for chunk in self._found), default=0)
        return self._longer_borrowed(plan, limit, min(reach, limit) // ENTRY_TOKENS * ENTRY_TOKENS)

    def _longer_borrowed(self, own: LoadPlan, limit: int, start: int) -> LoadPlan:
        """`start` is that of the first chunk that is not stored whole."""
        stop = min(self._chain.tokens, limit + FORK_TOKENS - 1, start + ENTRY_TOKENS - 1)
        tiers = self._tiers if stop - stop % FORK_TOKENS > own.tokens else ()
        forks = {fork for tier in tiers for fork in walk(tier, self._chain, start, stop)}
        shared, plan = start, own
        for fork in sorted(forks, key=lambda fork: (fork.shared, fork), reverse=True):
            tokens = min(fork.shared, limit)
            if tokens <= own.tokens:
                break
            is_found = [kind != STATE and self._borrow(fork, kind) for kind in self._kinds]
            shared = max(shared, tokens * any(is_found))
            if all(is_found) and not self._missing_from_windows(tokens, fork.shared):
                plan = self._plan(tokens, fork.shared)
                break
        return plan._replace(stranded=shared) if shared > plan.tokens else plan

    def _borrow(self, fork: Fork, kind: int) -> bool:
        chunk = Chunk(fork.shared, kind)
        for tier in self._tiers:
            if chunk not in self._found:
                namings = [naming for naming in self._namings if (chunk, tier.number, naming.tag) not in self._unusable]
                for replica in locate_donor(tier, self._chain, fork, kind, namings):
                    self._found.setdefault(chunk, replica)
        return chunk in self._found

    def _plan(self, tokens: int, end: int) -> LoadPlan:
        chunks = needed_chunks(self._kinds, tokens, end, self._whole_windows)
        return LoadPlan(tokens, end, tuple(self._found[chunk] for chunk in chunks))

    def _longest_own(self, limit: int, reach: int) -> LoadPlan:
        for stretch in _stretches(reach):
            for end in self._ends_in(range(stretch.start, min(stretch.stop, reach + 1)), limit):
                if end > reach:
                    continue
                tokens = min(end, limit)
                missing = self._missing_from_windows(tokens, end)
                if not missing:
                    return self._plan(tokens, end)
                reach = missing.end - 1  # every end between needs that chunk too
        return LoadPlan()

    def _first_missing(self, chunks: Sequence[Chunk]) -> Chunk | None:
        """Chunks mostly lie where the one before them does, so only one is looked for in every tier and format."""
        for place, chunk in enumerate(chunks):
            if chunk in self._found:
                continue
            self._find([chunk])
            if chunk not in self._found:
                return chunk
            found = self._found[chunk]
            rank = next(rank for rank, naming in enumerate(self._namings) if naming.tag == found.tag)
            for tier in self._tiers[: found.tier + 1]:
                if tier.bundles:
                    self._sample(tier, chunks[place:])
                    continue
                namings = self._namings[0 if tier.number == found.tier else rank : rank + 1]
                self._ask(tier, ((later, naming) for later in chunks[place + 1 :] for naming in namings))
        return None

    def _sample(self, tier: GuardedTier, chunks: Sequence[Chunk]) -> None:
        """Asks about a few chunks, and takes those between two in the same format to be there in that format too.

        A load that finds otherwise searches again, and the chunks that it missed are then asked about.
        """
        last = len(chunks) - 1
        places = [*range(0, last, max(isqrt(last), _SHORTEST_STRIDE)), last]
        self._ask(tier, ((chunks[place], naming) for place in places for naming in self._namings))
        doubtful: list[Chunk] = []
        for left, right in pairwise(places):
            before, after = self._found.get(chunks[left]), self._found.get(chunks[right])
            for chunk in chunks[left + 1 : right]:
                is_between = before and after and before.tier == after.tier == tier.number and before.tag == after.tag
                if before and is_between and (chunk, tier.number, before.tag) not in self._asked:
                    self._found.setdefault(chunk, before._replace(chunk=chunk))
                else:
                    doubtful.append(chunk)
            if after is None:
                break
        self._ask(tier, ((chunk, naming) for chunk in doubtful for naming in self._namings))

    def _missing_from_windows(self, tokens: int, end: int) -> Chunk | None:
        for kind in self._kinds:
            if kind > 0 and (missing := self._first_missing(chunks_between(kind, first_needed(kind, tokens), end))):
                return missing
        return None

    def _ends_in(self, ends: range, limit: int) -> list[int]:
        """Those at which every kind has a chunk, longest first."""
        first, *others = self._kinds
        for tier in self._tiers:
            wanted = ends
            if first == FULL and not others:  # only a longer one is any use
                longest = max((chunk.end for chunk in self._found if chunk.end in ends), default=ends.start - 1)
                wanted = range(longest + 1, ends.stop if longest < limit else 0)
            if wanted:
                self._ask(tier, possible_ends(tier, self._chain, self._kinds, first, wanted, self._namings))
        found = [end for end in reversed(ends) if (end, first) in self._found]
        for kind in others:
            self._find([Chunk(end, kind) for end in found])
            found = [end for end in found if (end, kind) in self._found]
        return found

    def _find(self, chunks: Sequence[Chunk]) -> None:
        """Each is taken from the first tier that has it, in the best format there."""
        for tier in self._tiers:
            self._ask(tier, ((chunk, naming) for chunk in chunks for naming in self._namings))

    def _ask(self, tier: GuardedTier, questions: Iterable[Question]) -> None:
        new = [
            (chunk, naming)
            for chunk, naming in questions
            if chunk not in self._found and (chunk, tier.number, naming.tag) not in self._asked
        ]
        if new:
            self._asked.update([(chunk, tier.number, naming.tag) for chunk, naming in new])
            for replica in locate(tier, self._chain, new):
                self._found.setdefault(replica.chunk, replica)


def _stretches(reach: int) -> Iterator[range]:
    """The ends to try, longest first. Without windows or state, the first stretch always settles it."""
    low, step = reach - reach % ENTRY_TOKENS, ENTRY_TOKENS
    while reach > 0:
        yield range(max(low, 1), reach + 1)
        reach = low - 1
        low -= step
        step *= 4

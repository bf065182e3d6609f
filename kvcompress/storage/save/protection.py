"""Protects what one tier holds of a prompt."""

from kvcompress.storage.formats import FULL, Chunk, Formats
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.index.forks import fork_key, walk
from kvcompress.storage.index.markers import marker_keys
from kvcompress.storage.index.plan import chunks_between
from kvcompress.storage.index.search import Search, locate
from kvcompress.storage.keys import Chain


def protect_prefix(tier: GuardedTier, formats: Formats, chain: Chain) -> int | None:
    """Returns how many tokens are protected, or None if the tier cannot protect."""
    groups = _groups(tier, formats, chain)
    count = tier.protect(list(groups.values()))
    if count is None:
        tier.warn_once("cannot protect", "it cannot protect entries, so they are kept like any others")
        return None
    ends = [0, *groups]
    # Or else the tier has failed, or has just lost a key.
    if count < len(groups) and tier.writable and None not in tier.sizes(groups[ends[count + 1]]):
        tier.warn_once(
            "protected_size",
            f"only {ends[count]} of a prefix's {ends[-1]} tokens are protected, as more would pass its protected_size. "
            "Raise that, or run `kvcompress store unprotect`",
        )
    return ends[count]


def _groups(tier: GuardedTier, formats: Formats, chain: Chain) -> dict[int, list[str]]:
    """The keys of the longest stored prefix, by the end of the shortest hit that needs them."""
    end = Search([tier], formats, chain).longest(chain.tokens, borrows=False).end
    # Also the chunks before a window, which some engines read.
    chunks = [chunk for kind in formats.kinds for chunk in chunks_between(kind, 0, end)]
    entries: dict[Chunk, list[str]] = {}
    for replica in locate(tier, chain, [(chunk, found) for chunk in sorted(chunks) for found in formats.accepted]):
        entries.setdefault(replica.chunk, formats.by_tag[replica.tag].keys(chain, replica.chunk))
    markers = list({key for chunk in entries for key in marker_keys(chain, formats.kinds, chunk.end)})
    present = {key for key, size in zip(markers, tier.sizes(markers), strict=True) if size}

    groups: dict[int, list[str]] = {}
    for chunk in sorted(chunks):
        if chunk not in entries and chunk.kind == FULL:  # evicted since the search
            return groups if formats.kinds == [FULL] else {}
        # With windows or state, a prefix's beginning gives no hit by itself.
        group = groups.setdefault(chunk.end if formats.kinds == [FULL] else end, [])
        group += [key for key in marker_keys(chain, formats.kinds, chunk.end) if key in present]
        group += entries.get(chunk, [])
        if chunk.end == end and chunk.kind == FULL:
            group += [fork_key(chain, fork.at) for fork in walk(tier, chain, chunk.start, end)]
    return {end: list(dict.fromkeys(group)) for end, group in groups.items()}

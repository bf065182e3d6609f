"""Listing, checking and erasing what a tier holds. Unlike a store, these raise when the tier fails. Needs no torch."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from kvcompress.codecs.records import decode_header, split_records
from kvcompress.core.errors import FormatError, InputError, StoreError, UnsupportedError
from kvcompress.core.files import PathLike
from kvcompress.core.memory import Value
from kvcompress.core.progress import log
from kvcompress.storage.entries import MARKER_VALUE, ShapeFacts, open_entry, open_fork, open_pinned
from kvcompress.storage.keys import FORK_TOKENS, KeyFacts, entry_start, key_facts, model_tag, tenant_tag
from kvcompress.storage.registry import open_url
from kvcompress.storage.tier import Tier, is_pinned
from kvcompress.storage.tiers.encrypted import EncryptedTier, unwrapped
from kvcompress.storage.tiers.encrypted_format import key_id_of

# Someone is waiting for this answer and for nothing else, so it may take longer than a lookup.
_TIMEOUT = 5.0
_BATCH_KEYS, _BATCH_BYTES = 2000, 2**26


@dataclass(frozen=True)
class Selection:
    """All that are given must hold. `model` is a name or a digest's beginning; `tenant` is a salt or its tag."""

    model: str | None = None
    tenant: str | None = None
    unused_for: float | None = None  # seconds


class Listed(NamedTuple):
    key: str
    size: int
    last_used: float
    facts: KeyFacts | None

    @property
    def is_marker(self) -> bool:
        return self.facts is not None and self.facts.kind == "marker"


class Summary(NamedTuple):
    """The entries of one model, tenant and representation, or what is pinned for a model."""

    model: str
    tenant: str | None
    representation: str
    entries: int
    tokens: int
    bytes: int
    protected_bytes: int


class Verdict(NamedTuple):
    checked: int
    damaged: list[str]
    newer: list[str]


class _Foreign(Exception):
    """A value is encrypted under a key that was not given."""


class Inventory:
    """A tier's keys as they were when it was opened, and as it stores them: with `key_file`, keyed."""

    def __init__(self, tier: Tier) -> None:
        self._tier = unwrapped(tier)
        self._keyring = {secret.id: secret for secret in tier.keyring} if isinstance(tier, EncryptedTier) else {}
        self._items = [Listed(*item, key_facts(item.key)) for item in self._tier.scan()]
        self.shapes: list[ShapeFacts] = []
        self._names: dict[str, str] = {}
        self._encrypted_models: set[str] = set()  # the tags that are known to be keyed by one of ours
        self._read_shapes()

    def _read_shapes(self) -> None:
        models = {item.key: item.facts.model for item in self._items if item.facts and item.facts.kind == "shape"}
        foreign = set()
        for key, value in zip(models, self._tier.get(list(models)), strict=True):
            try:
                shape, _ = open_pinned(*self._decrypted(key, value or b""), ShapeFacts)
            except _Foreign:
                foreign.add(models[key])
                continue
            except (FormatError, UnsupportedError):  # its entries are then listed by tag alone
                continue
            if self._keyring and key_id_of(value or b"") is None:  # anyone could have written it
                continue
            if shape not in self.shapes:  # writers of format 1 keep it under another key
                self.shapes.append(shape)
            self._names[models[key]] = str(shape.model)
        self._encrypted_models = set(self._names) if self._keyring else set()
        if foreign:
            log.warning(
                "What is listed as model %s is encrypted under a key that was not given. It cannot be checked, or "
                "found by its model's name or its tenant's salt.",
                ", ".join(sorted(foreign)),
            )

    def _decrypted(self, key: str, value: Value) -> tuple[str, Value]:
        """The key and value that the store wrote. A marker does not say its key, and keeps the stored one."""
        key_id = key_id_of(value)
        if key_id in self._keyring:
            plain = self._keyring[key_id].decrypt(key, value)
            record = next(split_records(plain), None)
            if record is None or plain == MARKER_VALUE:
                return key, plain
            return decode_header(record.contents()[0], tuple[str, object])[0], plain
        facts = key_facts(key)
        if facts and facts.model in self._encrypted_models:
            raise FormatError("it is not encrypted under its name's key")
        if key_id:
            raise _Foreign
        return key, value

    def _spellings(self, purpose: str, tag: str) -> set[str]:
        """A model's or tenant's tag as it is stored: under each key, and from before the tier was encrypted."""
        return {tag, *(secret.keyed(purpose, tag) for secret in self._keyring.values())}

    def model_name(self, tag: str) -> str:
        return self._names.get(tag, tag)

    def shapes_of(self, model: str) -> list[ShapeFacts]:
        found = [
            s
            for s in self.shapes
            if model in (s.model.name, str(s.model)) or (len(model) >= 8 and s.model.digest.startswith(model))
        ]
        return found or [shape for shape in self.shapes if shape.model.digest == model]

    def select(self, selection: Selection) -> list[Listed]:
        """What is pinned belongs to no tenant and has no age, so those conditions leave it out."""
        items = self._items
        if selection.model is not None:
            digests = {selection.model, *(shape.model.digest for shape in self.shapes_of(selection.model))}
            tags = {selection.model}.union(*(self._spellings("model", model_tag(digest)) for digest in digests))
            items = [item for item in items if item.facts and item.facts.model in tags]
            if self._names and not items:
                known = ", ".join(dict.fromkeys(self._names.values()))
                raise InputError(f"it holds nothing of the model {selection.model}, only of {known}")
        if selection.tenant is not None:
            tenants = {selection.tenant, *self._spellings("tenant", tenant_tag(selection.tenant))}
            if not (items := [item for item in items if item.facts and item.facts.tenant in tenants]):
                log.warning("The store holds nothing of that tenant. Check the salt's spelling.")
        if selection.unused_for is not None:
            cutoff = time.time() - selection.unused_for
            items = [item for item in items if item.last_used < cutoff and not is_pinned(item.key)]
        return sorted(items, key=lambda item: item.last_used, reverse=True)

    def listed(self, selection: Selection) -> list[Listed]:
        """`select`, without markers."""
        return [item for item in self.select(selection) if not item.is_marker]

    def summarise(self, selection: Selection) -> list[Summary]:
        groups: dict[tuple[str, str, str], list[Listed]] = defaultdict(list)
        for item in self.listed(selection):
            facts = item.facts or KeyFacts("unknown", "unknown")
            groups[facts.model, facts.tenant or "", facts.representation or facts.kind].append(item)
        protected = set(self.protected([item for items in groups.values() for item in items]))
        summaries = []
        unsalted = self._spellings("tenant", tenant_tag(None))
        for (model, tag, representation), items in sorted(groups.items()):
            tenant = tenant_tag(None) if tag in unsalted else tag
            # An entry's positions are stored once for each group of layers.
            ends = {item.facts.prefix: item.facts.end for item in items if item.facts and item.facts.kind == "tokens"}
            tokens, size = sum(end - entry_start(end) for end in ends.values()), sum(item.size for item in items)
            counts = len(items), tokens, size, sum(item.size for item in items if item in protected)
            summaries.append(Summary(self.model_name(model), tenant or None, representation, *counts))
        return summaries

    def protected(self, items: list[Listed]) -> list[Listed]:
        return list(compress(items, self._tier.are_protected([item.key for item in items])))

    def unprotect(self, selection: Selection) -> list[Listed]:
        """Returns what was protected. A prefix's end is then evicted first, and an entry before its markers."""
        items = self.protected(self.select(selection))
        items.sort(key=lambda item: (item.facts.end if item.facts else 0, not item.is_marker))
        self._tier.unprotect([item.key for item in items])
        return items

    def verify(self, selection: Selection, repair: bool = False) -> Verdict:
        """Checks every checksum. `repair` removes what is damaged, and corrects the tier's own bookkeeping.

        What is encrypted is authenticated too, or passed over if its key was not given.
        """
        checked, damaged, newer = 0, [], []
        with_format_1 = set()  # models
        for keys in _batches(self.select(selection)):
            for key, value in zip(keys, self._tier.get(keys), strict=True):
                facts = key_facts(key)
                if value is None:  # evicted meanwhile
                    continue
                try:
                    if not facts:
                        newer.append(key)
                    elif facts.kind == "marker" and facts.layer == FORK_TOKENS:
                        open_fork(*self._decrypted(key, value))
                    elif facts.kind == "marker":
                        damaged += [key] * (self._decrypted(key, value)[1] != MARKER_VALUE)
                    elif is_pinned(key):
                        open_pinned(*self._decrypted(key, value), object)
                    elif all(frame.representation.version == 1 for frame in open_entry(*self._decrypted(key, value))):
                        with_format_1.add(facts.model)
                except _Foreign:
                    continue
                except FormatError:
                    damaged.append(key)
                except UnsupportedError:
                    newer.append(key)
                checked += not (facts and facts.kind == "marker")
        if repair:
            self._tier.delete(damaged)
            if selection == Selection():
                self._tier.delete(self._needless_shapes(with_format_1, damaged))
            self._tier.repair()
        return Verdict(checked, damaged, newer)

    def _needless_shapes(self, with_format_1: set[str], damaged: list[str]) -> list[str]:
        """A shape under format 1's key makes lookups try every position, for entries that have no markers."""
        keys = {item.key for item in self._items if item.facts and item.facts.model not in with_format_1}
        return [key for key in keys if ".shape." in key and key.replace(".shape.", ".layout.") in keys - {*damaged}]

    def clear(self, selection: Selection) -> list[Listed]:
        """Returns what it removed."""
        items = self.select(selection)
        for at in range(0, len(items), _BATCH_KEYS):
            self._tier.delete([item.key for item in items[at : at + _BATCH_KEYS]])
        self._tier.repair()
        return [item for item in items if not item.is_marker]


@contextmanager
def open_inventory(url: PathLike) -> Iterator[Inventory]:
    with open_tier(url) as tier:
        yield Inventory(tier)


@contextmanager
def open_tier(url: PathLike) -> Iterator[Tier]:
    tier, name, _, _ = open_url(url, _TIMEOUT)
    try:
        if not tier.persistent:
            raise InputError("a memory tier lasts only as long as its processes, and the commands do not reach it")
        yield tier
    except (OSError, InputError) as error:
        raise StoreError(f"store {name}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        tier.close()


def _batches(items: list[Listed]) -> Iterator[list[str]]:
    keys, size = [], 0
    for item in items:
        keys.append(item.key)
        if (size := size + item.size) >= _BATCH_BYTES or len(keys) >= _BATCH_KEYS:
            yield keys
            keys, size = [], 0
    yield keys

"""`s3://`: a bucket. Each request takes time and money, so all the entries of one position share an object."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from kvcompress.core.errors import UsageError
from kvcompress.core.memory import Value
from kvcompress.core.quantities import parse_duration
from kvcompress.storage.keys import MARKER
from kvcompress.storage.tier import KEY, PINNED, Expired, Item, Tier, Write, is_pinned
from kvcompress.storage.tiers.s3_bucket import Bucket, Listing, in_parallel
from kvcompress.storage.tiers.s3_bundle import TABLE_BYTES, Bundle, pack_bundle
from kvcompress.storage.urls import TierUrl

# Only the first folder expires, so one lifecycle rule covers it and no profile.
_ENTRIES, _PINNED = "entries/", "pinned/"
_OTHER = _ENTRIES + "other/"

_POSITION = r"(\w{12})\.(\w{16})\.(\w{40}\.\d+)"
_ENTRY_KEY = re.compile(_POSITION + r"\.([\w-]+\.[ls]\d+)")
_BUNDLE = re.compile(_ENTRIES + _POSITION.replace(r"\.", "/", 2))
_MODELS_OWN = re.compile(r"^(\w{12})\.(?=\w)")

# Beyond so many keys in one folder, such as a profile's parts, it is listed.
_MOST_HEADS = 4
# Sizes in a plan may be another chunk's, and a second request costs more than a few spare bytes.
_SIZE_MARGIN = 1.5

# By object, the member that each key names. An object that is no bundle has the one member "".
Members = dict[str, dict[str, str]]


class S3Tier(Tier):
    remote = True
    evicts = False
    bundles = True

    def __init__(self, url: TierUrl, timeout: float) -> None:
        if "size" in url.options:
            raise url.error("a bucket has no size; bound it with ttl= and `store gc`, or with a lifecycle rule")
        self._bucket = Bucket(url, timeout)
        self._ttl = url.take("ttl", parse_duration)

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        jobs: list[Callable[[], dict[str, Any]]] = []
        by_folder: dict[str, list[str]] = {}
        for name, members in _by_object(keys).items():
            if "" in members:
                by_folder.setdefault(name.rpartition("/")[0] + "/", []).append(name)
            else:
                jobs.append(partial(self._sizes_in_bundle, name, members))
        for folder, names in by_folder.items():
            if len(names) > _MOST_HEADS and folder.startswith((_PINNED, _OTHER)):  # a tenant's folder may be huge
                jobs.append(partial(self._sizes_in_folder, folder))
            else:
                jobs += [partial(self._size_of, name) for name in names]
        return _gather(keys, jobs)

    def get(self, keys: Sequence[str]) -> list[Value | None]:
        return _gather(keys, [partial(self._read, name, members, None) for name, members in _by_object(keys).items()])

    def get_into(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> list[Value | None]:
        """The buffers only say how much to ask for, since a bundle may also hold windows and states that are not."""
        expected = dict(zip(keys, map(len, buffers), strict=True))
        jobs: list[Callable[[], dict[str, Any]]] = []
        for name, members in _by_object(keys).items():
            length = TABLE_BYTES + int(_SIZE_MARGIN * sum(expected[key] for key in members.values()))
            jobs.append(partial(self._read, name, members, length))
        return _gather(keys, jobs)

    def put(self, writes: Sequence[Write]) -> int:
        values = {key: value for key, value in writes if value is not None}
        objects = [
            (name, {member: values[key] for member, key in members.items()})
            for name, members in _by_object(values).items()
        ]
        # A lookup that finds a prefix's end counts on what lies before it.
        objects.sort(key=lambda job: "" not in job[1])
        for batch in objects[:-1], objects[-1:]:
            in_parallel(lambda job: self._write(*job), batch)
        return 0

    def delete(self, keys: Sequence[str]) -> None:
        objects = list(_by_object(keys).items())
        emptied = in_parallel(lambda job: self._take_out(*job), objects)
        self._bucket.delete([name for (name, _), is_empty in zip(objects, emptied, strict=True) if is_empty])

    def scan(self) -> Iterator[Item]:
        """What has expired too, since it is still there to be erased."""
        for folder in _PINNED, _ENTRIES:
            for page in self._ours(folder):
                for items in in_parallel(self._items_of, page):
                    yield from items

    def expire(self) -> Expired:
        if not self._ttl:
            raise UsageError("the URL has no ttl, so nothing expires; add one, as in ?ttl=7d")
        objects = size = 0
        for page in self._ours(_ENTRIES):
            expired = [found for found in page if not self._is_live(found.name, found.written)]
            self._bucket.delete([found.name for found in expired])
            objects += len(expired)
            size += sum(found.size for found in expired)
        return Expired(objects, size)

    def protected_room(self) -> float:
        return math.inf

    def _is_live(self, name: str, written: float) -> bool:
        return not self._ttl or name.startswith(_PINNED) or time.time() - written < self._ttl

    def _live_bundle(self, name: str, length: int | None = TABLE_BYTES) -> Bundle | None:
        bundle = Bundle.open(self._bucket, name, length)
        return bundle if bundle and self._is_live(name, bundle.written) else None

    def _ours(self, folder: str) -> Iterator[list[Listing]]:
        for page in self._bucket.pages(folder):
            yield [found for found in page if _is_ours(found.name)]

    def _size_of(self, name: str) -> dict[str, int]:
        found = self._bucket.head(name)
        return {_key_of(name): found.size} if found and self._is_live(name, found.written) else {}

    def _sizes_in_folder(self, folder: str) -> dict[str, int]:
        listed = [found for page in self._ours(folder) for found in page]
        return {_key_of(name): size for name, size, written in listed if self._is_live(name, written)}

    def _sizes_in_bundle(self, name: str, members: dict[str, str]) -> dict[str, int | None]:
        bundle = self._live_bundle(name)
        return {key: bundle.sizes.get(member) for member, key in members.items()} if bundle else {}

    def _read(self, name: str, members: dict[str, str], length: int | None) -> dict[str, Value]:
        if "" in members:
            found = self._bucket.get(name)
            return {members[""]: found.data} if found and self._is_live(name, found.written) else {}
        bundle = self._live_bundle(name, length)
        return {members[member]: value for member, value in bundle.read(members).items()} if bundle else {}

    def _write(self, name: str, values: dict[str, Value]) -> None:
        """Of two writers that race, one may drop what the other added. That is a miss, and is then written again."""
        if "" in values:
            self._bucket.put(name, values[""])
        else:
            old = self._live_bundle(name)
            self._bucket.put(name, pack_bundle(old.without(values) if old else {}, values))

    def _take_out(self, name: str, members: dict[str, str]) -> bool:
        """Returns whether the whole object is to go."""
        bundle = None if "" in members else self._live_bundle(name)
        if bundle is None or bundle.is_damaged:
            return True
        if members.keys().isdisjoint(bundle.sizes):
            return False
        if kept := bundle.without(members):
            self._bucket.put(name, pack_bundle(kept, {}))
        return not kept

    def _items_of(self, found: Listing) -> list[Item]:
        key = _key_of(found.name)
        if not _BUNDLE.fullmatch(found.name):
            return [Item(key, found.size, found.written)]
        bundle = Bundle.open(self._bucket, found.name)
        return [Item(f"{key}.{member}", size, found.written) for member, size in bundle.sizes.items()] if bundle else []


def _place(key: str) -> tuple[str, str]:
    """Its object, and which member of that it is."""
    if is_pinned(key):
        return _PINNED + _MODELS_OWN.sub(r"\1/", key.removeprefix(PINNED)), ""
    match = _ENTRY_KEY.fullmatch(key)
    if match is None:
        return _OTHER + key, ""
    model, tenant, position, member = match.groups()
    name = f"{_ENTRIES}{model}/{tenant}/{position}"
    # Many prompts share a marker, so their writers would race for its bundle.
    return (f"{name}.{member}", "") if member.startswith(f"{MARKER}.") else (name, member)


def _key_of(name: str) -> str:
    """For a bundle, what its keys begin with."""
    return name.removeprefix(_OTHER).removeprefix(_ENTRIES).replace("/", ".")


def _is_ours(name: str) -> bool:
    key = _key_of(name)
    return bool(_BUNDLE.fullmatch(name) or (KEY.fullmatch(key) and _place(key) == (name, "")))


def _by_object(keys: Iterable[str]) -> Members:
    objects: Members = {}
    for key in keys:
        name, member = _place(key)
        objects.setdefault(name, {})[member] = key
    return objects


def _gather(keys: Sequence[str], jobs: Sequence[Callable[[], dict[str, Any]]]) -> list[Any]:
    found = {key: answer for answers in in_parallel(lambda job: job(), jobs) for key, answer in answers.items()}
    return list(map(found.get, keys))

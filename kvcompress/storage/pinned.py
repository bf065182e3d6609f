"""What persistent tiers keep beside entries, exempt from eviction: each model's name and shape, and its profiles."""

from contextlib import suppress
from typing import NamedTuple, TypeVar

from kvcompress.codecs.frame_header import PackedLayout
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import keep_profile, kept_path, load_profile
from kvcompress.core.errors import FormatError, UnsupportedError
from kvcompress.core.memory import Value
from kvcompress.core.progress import log
from kvcompress.storage.entries import ShapeFacts, open_pinned, pack_pinned
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.keys import Namespace

Facts = TypeVar("Facts")

# Far below Redis's limit for a value, and quick enough to send within a timeout.
_PART_BYTES = 2**22


class Newest(NamedTuple):
    """The model's profile that readers should take. Of two, the greater is the better."""

    full: bool
    created: str
    id: str
    parts: int

    @classmethod
    def of(cls, profile: Profile) -> "Newest":
        return cls(
            profile.info.calibration.is_full and profile.info.is_preferred,
            profile.header.created,
            profile.id,
            profile.nbytes // _PART_BYTES + 1,
        )

    def keys(self, namespace: Namespace) -> list[str]:
        return [namespace.pinned_key("profile", self.id, number) for number in range(self.parts)]


def publish(tier: GuardedTier, namespace: Namespace, profile: Profile | None) -> None:
    """Checked at every write, since a tier may have been emptied meanwhile."""
    shape_key = namespace.pinned_key("shape", namespace.shape_tag)
    ours = None if profile is None or tier.has_warned(f"no room for {profile.id}") else Newest.of(profile)
    keys = ours.keys(namespace) if ours else []
    has_shape, *parts = tier.sizes([shape_key, *keys])
    if has_shape is None:
        tier.put([(shape_key, pack_pinned(shape_key, ShapeFacts(namespace.model, PackedLayout.of(namespace.shape))))])
    if profile is None or ours is None or (None in parts and not _upload(tier, keys, profile)):
        return
    theirs = newest_in(tier, namespace)
    if theirs is None or ours > theirs:
        key = namespace.pinned_key("newest")
        tier.put([(key, pack_pinned(key, ours))])


def _upload(tier: GuardedTier, keys: list[str], profile: Profile) -> bool:
    if not tier.writable:
        return False
    tier.delete(keys)  # so that parts left from a broken upload do not count against its room
    data, count = memoryview(profile.to_bytes()), len(keys)
    cuts = [len(data) * number // count for number in range(count + 1)]
    if not tier.put([(key, pack_pinned(key, None, data[cuts[n] : cuts[n + 1]])) for n, key in enumerate(keys)]):
        tier.delete(keys)
        return False
    if None in tier.sizes(keys) and tier.readable:
        message = f"its size leaves no room for profile {profile.id}, so other machines need their own copy of that"
        tier.warn_once(f"no room for {profile.id}", message)
        return False
    return True


def newest_in(tier: GuardedTier, namespace: Namespace) -> Newest | None:
    key = namespace.pinned_key("newest")
    found = _opened(tier, key, tier.get([key])[0], Newest)
    return found[0] if found else None


def download(tier: GuardedTier, namespace: Namespace, wanted: Newest) -> Profile | None:
    """Also keeps it in the data folder, where the next process finds it."""
    if path := kept_path(wanted.id):
        with suppress(FormatError):
            return load_profile(path)
    keys = wanted.keys(namespace)
    values = tier.get(keys, len(keys) * _PART_BYTES)
    parts = [_opened(tier, key, value, type(None)) for key, value in zip(keys, values, strict=True)]
    if not all(parts):
        return None
    try:
        profile = Profile.from_bytes(part[1] for part in parts if part)
    except FormatError as error:
        tier.remove_damaged(dict.fromkeys(keys, error))
        return None
    except (UnsupportedError, OSError) as error:
        tier.warn_once("profile", f"cannot use its profile {wanted.id}: {error}")
        return None
    try:
        log.info("Fetched profile %s from %s, and kept it as %s", profile.id, tier.name, keep_profile(profile))
    except OSError as error:
        log.warning("Fetched profile %s from %s, but cannot keep it: %s", profile.id, tier.name, error)
    return profile


def _opened(tier: GuardedTier, key: str, value: Value | None, facts: type[Facts]) -> tuple[Facts, memoryview] | None:
    try:
        return None if value is None else open_pinned(key, value, facts)
    except FormatError as error:
        tier.remove_damaged({key: error})
    except UnsupportedError as error:
        tier.warn_once("newer", f"passing over {key}, since {error}")
    return None

"""Settles, for each model, which profile a store uses and so which formats it reads and writes."""

from collections.abc import Sequence

from kvcompress.codecs.registry import parse_spec
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import ProfileLike, load_profile, missing_profile, profile_for_model
from kvcompress.core.errors import FormatError, UnsupportedError
from kvcompress.core.progress import log
from kvcompress.storage import pinned
from kvcompress.storage.formats import Formats
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.keys import Namespace


class Catalogue:
    """`codecs` has a spec for each tier, or None for `default`. A choice, once made, holds while the store is open."""

    def __init__(
        self, tiers: Sequence[GuardedTier], codecs: Sequence[str | None], default: str, profile: ProfileLike | None
    ) -> None:
        fallback = parse_spec(default)
        self._tiers, self._specs = tiers, [parse_spec(codec) if codec else fallback for codec in codecs]
        self._needs_profile = any(spec.codec_type.needs_profile for spec in self._specs)
        self._given = load_profile(profile) if profile is not None and self._needs_profile else None
        self._settled: dict[str, Formats] = {}
        self._spoilt: set[str] = set()  # models whose profile exists, but could not be read

    def formats(self, namespace: Namespace, require_profile: bool) -> Formats:
        """While no profile can be had, the tiers that need one get no codec.

        That is an error only with `require_profile`, and only if the cause is no fault.
        """
        if settled := self._settled.get(namespace.shape_tag):
            return settled
        profile = self._given or (self._best_profile(namespace) if self._needs_profile else None)
        codecs = [
            codec_type(settings, profile if codec_type.needs_profile else None)
            if profile or not codec_type.needs_profile
            else None
            for codec_type, settings in self._specs
        ]
        formats = Formats(codecs, namespace.shape)
        if formats.complete:
            return self._settled.setdefault(namespace.shape_tag, formats)
        if require_profile and namespace.shape_tag not in self._spoilt and all(tier.readable for tier in self._tiers):
            raise missing_profile(namespace.model, also_in="the store")
        return formats

    def _best_profile(self, namespace: Namespace) -> Profile | None:
        """The model's newest full profile, kept here or in a tier; failing that, a quick one that a tier holds."""
        try:
            local = profile_for_model(namespace.model)
        except (FormatError, UnsupportedError, OSError) as error:
            local = None
            self._note_spoilt(namespace, str(error))
        offers = [
            (found, tier) for tier in self._tiers if tier.persistent and (found := pinned.newest_in(tier, namespace))
        ]
        for found, tier in sorted(offers, key=lambda offer: offer[0], reverse=True):
            if local and pinned.Newest.of(local) >= found:
                break
            if profile := pinned.download(tier, namespace, found):
                return profile
            self._note_spoilt(namespace, f"profile {found.id} cannot be read from {tier.name}")
        return local

    def _note_spoilt(self, namespace: Namespace, reason: str) -> None:
        if namespace.shape_tag not in self._spoilt:
            self._spoilt.add(namespace.shape_tag)
            log.warning("Until a sound profile is found, tiers that need one are not used: %s.", reason)

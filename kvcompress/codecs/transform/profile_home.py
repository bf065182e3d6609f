"""Where profiles are kept, and how the right one is found. A kept profile is overwritten only if damaged."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

import platformdirs
from msgspec.structs import replace

from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.transform import hub
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_info import VERSION, ProfileHeader, read_profile_header, verify_profile
from kvcompress.core.errors import FormatError, ProfileError, UnsupportedError
from kvcompress.core.files import PathLike
from kvcompress.core.layout import Layout, ModelId
from kvcompress.core.progress import log, warn_once

# A profile, its file, the id of a kept one, or an hf:// address.
ProfileLike = Profile | PathLike

_ID = re.compile("[0-9a-f]{16}")


def data_folder() -> Path:
    return Path(os.environ.get("KVCOMPRESS_HOME") or platformdirs.user_data_dir("kvcompress", False)).expanduser()


def profile_folder(quick: bool = False) -> Path:
    return data_folder() / ("quick-profiles" if quick else "profiles")


def require_writable_home(quick: bool) -> None:
    """So that a calibration fails before its work, not after."""
    folder = profile_folder(quick)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ProfileError(f"cannot keep profiles in {folder} ({error.strerror}); set KVCOMPRESS_HOME") from None


def keep_profile(profile: Profile) -> Path:
    path = kept_path(profile.id)
    if path is None or not _holds(path, profile.id):
        path = path or _new_path(profile)
        profile.save(path)
    return path


def receive_profile(profile_id: str, parts: Iterable[Buffer]) -> Profile:
    """Writes a profile's file to the data folder as its parts arrive, and keeps it if it is sound."""
    profile_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=profile_folder()) as folder:
        staged = Path(folder, profile_id)
        with staged.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        profile = require_id(Profile.load(staged), profile_id)
        path = _new_path(profile)
        path.parent.mkdir(exist_ok=True)
        staged.replace(path)
    return load_profile(path) if profile.path else profile


def require_id(profile: Profile, profile_id: str) -> Profile:
    if profile.id != profile_id:
        raise FormatError(f"it is profile {profile.id}, not {profile_id}")
    return profile


def _new_path(profile: Profile) -> Path:
    return profile_folder(not profile.info.calibration.is_full) / _file_name(profile.id, profile.info.version)


def _file_name(profile_id: str, version: int) -> str:
    """A program that knows only version 1 fails on a newer profile that it finds by name."""
    return f"{profile_id}.safetensors" if version == 1 else f"{profile_id}.v{version}.safetensors"


def _holds(path: Path, profile_id: str) -> bool:
    try:
        header = read_profile_header(path)
        verify_profile(path, header)
    except (FormatError, UnsupportedError):  # the id covers the version, so another version is damage too
        return False
    return header.id == profile_id


def is_profile_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def kept_path(profile_id: str) -> Path | None:
    if not is_profile_id(profile_id):  # ids come from files, and must not name other paths
        return None
    names = [_file_name(profile_id, version) for version in range(VERSION, 0, -1)]
    paths = (profile_folder(quick) / name for quick in (False, True) for name in names)
    copied_in = (path for quick in (False, True) for path, header in _kept(quick) if header.id == profile_id)
    return next(chain(filter(Path.is_file, paths), copied_in), None)


def load_profile(profile: ProfileLike) -> Profile:
    """From a file or the Hub, or by the id of a kept profile. The last ones loaded stay in memory."""
    if isinstance(profile, Profile):
        return profile
    if isinstance(profile, str) and profile.startswith(hub.PREFIX):
        return load_profile(_from_hub(profile, data_folder()))
    path = Path(profile) if Path(profile).exists() else kept_path(os.fspath(profile))
    if path is None:
        raise ProfileError(f"the profile {profile} is neither a file nor the id of one in {profile_folder()}")
    status = path.stat()
    version = path.absolute(), status.st_size, status.st_ctime_ns
    if _load_once(*version).is_damaged:  # a read can fail without the file changing, as on a stale NFS handle
        _load_once.cache_clear()
    return _load_once(*version)


@lru_cache
def _from_hub(address: str, home: Path) -> Path:
    """A process asks once. The profile is kept, since its publisher may replace it while files still need it."""
    path = hub.download(address)
    try:
        return keep_profile(load_profile(path))
    except FormatError as error:
        raise ProfileError(f"{address} cannot be used: {error}") from None
    except OSError as error:
        log.warning("Cannot keep a copy of %s in %s (%s).", address, home, error.strerror)
        return path


@lru_cache(maxsize=2)
def _load_once(path: Path, _size: int, _changed: int) -> Profile:
    return Profile.load(path)


def profile_with_id(needed: str, given: ProfileLike | None = None) -> Profile:
    """The profile that some frames were written with. No other can read them."""
    source = kept_path(needed) if given is None else given
    if source is None:
        raise ProfileError(
            f"it needs profile {needed}, which is not in {profile_folder()}; copy that profile's file there, "
            "or give it with --profile (a new `kvcompress calibrate --model MODEL` makes another, which cannot read it)"
        )
    try:
        profile = load_profile(source)
    except (ProfileError, FormatError) as error:
        raise ProfileError(f"it needs profile {needed}, but {error}") from None
    if profile.id != needed:
        raise ProfileError(f"it needs profile {needed}, but was given profile {profile.id}")
    return profile


def profile_for_model(model: ModelId, quick: bool = False) -> Profile | None:
    """The model's newest full profile, or its newest quick one if that is asked for."""
    kept = newest_kept(model, quick)
    return load_profile(kept[0]) if kept else None


def newest_kept(model: ModelId, quick: bool = False) -> tuple[Path, ProfileHeader] | None:
    """What `profile_for_model` would load."""
    for path, header in _newest_first(quick):
        if header.info.model and header.info.model.digest == model.digest and not header.info.calibration.kvtc:
            return path, header
    return None


def profile_for_cache(layout: Layout, given: ProfileLike | None = None) -> Profile:
    """`given`, or else the newest full profile of the cache's model, or of the one model that has its shape."""
    if given is not None:
        return load_profile(given)
    profile = profile_for_model(layout.model) if layout.model else _profile_for_shape(layout)
    if profile is None:
        raise missing_profile(layout.model)
    return profile


def missing_profile(model: ModelId | None, also_in: str | None = None) -> ProfileError:
    places = f"{profile_folder()} or {also_in}" if also_in else profile_folder()
    return ProfileError(
        f"there is no profile for {model or 'a cache of this shape'} in {places}; give --profile, or run: "
        f"kvcompress calibrate --model {shlex.quote(model.name) if model else 'MODEL'}"
    )


def _profile_for_shape(layout: Layout) -> Profile | None:
    newest: dict[str | None, tuple[Path, ProfileHeader]] = {}
    for path, header in _newest_first(quick=False):
        if without_state(layout).shape_difference(header.info.shape.unpack()) is None:
            newest.setdefault(header.info.model.digest if header.info.model else None, (path, header))
    if len(newest) > 1:
        choices = ", ".join(f"{header.id} for {header.info.model}" for _, header in newest.values())
        raise ProfileError(
            f"the cache names no model, and several have its shape; give --profile with one of {choices}"
        )
    return next((load_profile(path) for path, _ in newest.values()), None)


def without_state(layout: Layout) -> Layout:
    """The part of a cache that a profile is about."""
    return replace(layout, layers={i: replace(layer, states=()) for i, layer in layout.layers.items() if layer.tensors})


def _newest_first(quick: bool) -> list[tuple[Path, ProfileHeader]]:
    """Those made from dumps, or from very little text, come last."""
    fitting = (kept for kept in _kept(quick) if quick or kept[1].info.calibration.is_full)
    return sorted(fitting, key=lambda kept: (kept[1].info.is_preferred, kept[1].created), reverse=True)


def _kept(quick: bool) -> Iterator[tuple[Path, ProfileHeader]]:
    """One that a user copied in may have any name."""
    for path in filter(Path.is_file, profile_folder(quick).glob("[!.]*")):
        try:
            yield path, read_profile_header(path)
        except (FormatError, UnsupportedError, OSError) as error:
            warn_once(f"Passing over a kept profile: {error}")  # a store with no profile looks again and again

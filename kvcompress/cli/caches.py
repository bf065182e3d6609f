"""Opens a cache file by what it holds, whatever its name."""

from collections.abc import Callable
from pathlib import Path

import torch

from kvcompress.codecs.compression import load
from kvcompress.codecs.container import Container, is_container
from kvcompress.codecs.frames import FrameDecoder
from kvcompress.codecs.transform.profile_info import is_profile
from kvcompress.core.cache import KVCache
from kvcompress.core.dump import Dump
from kvcompress.core.errors import InputError


def open_dump(path: Path) -> Dump:
    if is_container(path):
        raise InputError(f"{path} is compressed already; `kvcompress decompress` turns it into a dump")
    if is_profile(path):
        raise InputError(f"{path} is a profile, not a cache")
    return Dump(path)


def cache_loader(path: Path, profile: str | None) -> Callable[[torch.device], KVCache]:
    """Checks the file's header and loads its profile now, so that a mistake shows before a model is loaded."""
    if not is_container(path):
        dump = open_dump(path)
        return lambda device: dump.read(dump.layout).to_device(device)
    with path.open("rb") as file:
        container = Container(file, str(path))
    with container.naming("its header"):
        needed = FrameDecoder(profile).codec(container.representation).profile
    return lambda device: load(path, profile=needed, device=device)

"""Opens cache files by what they hold, whatever their names, and puts shards together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from kvcompress.codecs.compression import assemble
from kvcompress.codecs.container import Container, is_container
from kvcompress.codecs.frames import FrameDecoder
from kvcompress.codecs.transform.profile_info import is_profile
from kvcompress.core.cache import CacheSource, KVCache
from kvcompress.core.dump import Dump
from kvcompress.core.errors import InputError
from kvcompress.core.layout import Layout, span
from kvcompress.core.shards import JoinedShards, missing_parts, narrowed, origin_of


def open_dump(path: Path) -> Dump:
    if is_container(path):
        raise InputError(f"{path} is compressed already; `kvcompress decompress` turns it into a dump")
    if is_profile(path):
        raise InputError(f"{path} is a profile, not a cache")
    return Dump(path)


def open_dumps(inputs: Sequence[Path]) -> list[tuple[Path, CacheSource]]:
    """Each cache among the inputs, with the path that names it. A folder stands for its dumps.

    Shards of one cache are joined, and named by their folder. A shard that is the only input stands alone.
    """
    paths = [path for given in inputs for path in (_dumps_in(given) if given.is_dir() else [given])]
    caches: list[tuple[Path, CacheSource]] = []
    sets: dict[object, list[Dump]] = {}
    for path in paths:
        dump = open_dump(path)
        if _is_shard(dump) and list(inputs) != [path]:
            sets.setdefault(origin_of(dump), []).append(dump)
        else:
            caches.append((path, dump))
    # A shard left over by itself was meant to go with the others, so joining them all names the stranger.
    broken = [dumps for dumps in sets.values() if _lacking_ranks(dumps) or missing_parts([d.layout for d in dumps])]
    if broken and len(sets) > 1 and min(map(len, broken)) == 1:
        JoinedShards({str(dump.path): dump for dumps in sets.values() for dump in dumps})
    return caches + [(Path(dumps[0].path).resolve().parent, _joined(dumps)) for dumps in sets.values()]


def _dumps_in(folder: Path) -> list[Path]:
    if not (found := sorted(folder.glob("*.safetensors"))):
        raise InputError(f"the folder {folder} holds no .safetensors dumps")
    return found


def _is_shard(dump: Dump) -> bool:
    return dump.place is not None or missing_parts([dump.layout]) is not None


def _lacking_ranks(dumps: list[Dump]) -> list[int]:
    places = [dump.place for dump in dumps if dump.place]
    return sorted(set(range(max((place.total for place in places), default=0))) - {place.number for place in places})


def _joined(dumps: list[Dump]) -> JoinedShards:
    seen: dict[object, Dump] = {}
    for dump in dumps:
        if (twin := seen.setdefault(dump.place or Path(dump.path).resolve(), dump)) is not dump:
            raise InputError(f"a shard is doubled: {twin.path} and {dump.path} are the same part of one cache")
    if lacking := _lacking_ranks(dumps):
        held = missing_parts([dump.layout for dump in dumps])
        raise InputError(
            f"a shard is missing: beside {dumps[0].path} there is none from rank {span(lacking)}"
            + (f", which has {held}" if held else "")
        )
    return JoinedShards({str(dump.path): dump for dump in dumps})


@contextmanager
def open_source(path: Path) -> Iterator[Container | CacheSource]:
    """One cache: a .kvc file, a dump, or a folder of its shards."""
    if not path.is_dir() and is_container(path):
        with path.open("rb") as file:
            yield Container(file, str(path))
        return
    (_, source), *others = open_dumps([path])
    if others:
        raise InputError(f"the folder {path} holds {1 + len(others)} caches; give one")
    yield source


def cache_loader(path: Path, profile: str | None) -> Callable[[Layout, torch.device], Callable[[], KVCache]]:
    """Checks the file's header and loads its profile now, so that a mistake shows before a model is loaded.

    The result readies the profile for a rank's shape and device, and gives a function that reads only those heads.
    """
    decoder, codec = FrameDecoder(profile), None
    with open_source(path) as source:
        layout = source.layout
        if isinstance(source, Container):
            with source.naming("its header"):
                codec = decoder.codec(source.representation)

    def load(shape: Layout, device: torch.device) -> KVCache:
        with open_source(path) as source:
            part = narrowed(source.layout, shape)
            if isinstance(source, Container):
                return assemble(source, decoder, device, part)
            return source.read(part).to_device(device)

    def ready(shape: Layout, device: torch.device) -> Callable[[], KVCache]:
        if codec:
            codec.prepare(narrowed(layout, shape), device)
        return partial(load, shape, device)

    return ready

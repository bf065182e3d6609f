"""Opens cache files by what they hold, whatever their names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from kvcompress.codecs.compression import assemble, decode_blocks, token_ids_of
from kvcompress.codecs.container import Container
from kvcompress.codecs.frames import FrameDecoder
from kvcompress.codecs.transform.profile_info import is_profile
from kvcompress.core.cache import CacheSource, KVCache
from kvcompress.core.difference import blocks_of
from kvcompress.core.errors import InputError, prefixed
from kvcompress.core.layout import Layout
from kvcompress.core.shards import narrowed
from kvcompress.core.view import empty_view
from kvcompress.dumps.formats import foreign_format, is_container
from kvcompress.dumps.forms import require_arranged
from kvcompress.dumps.hints import DumpHints
from kvcompress.dumps.reader import with_identity
from kvcompress.dumps.sets import Named, dump_paths, find_caches, only_cache
from kvcompress.dumps.token_ids import supplied_ids


def open_dumps(inputs: Sequence[Path], hints: DumpHints) -> list[Named]:
    """Each cache among the inputs, with the path that names it. A shard that is the only input stands alone."""
    paths = dump_paths(inputs)
    for path in paths:
        if not (is_container(path) or foreign_format(path)) and is_profile(path):
            raise InputError(f"{path} is a profile, not a cache")
    return find_caches(paths, hints, lone_shard=paths == list(inputs[:1]))


@contextmanager
def open_source(path: Path, hints: DumpHints) -> Iterator[Container | CacheSource]:
    """One cache: a .kvc file, a dump, or a folder of its shards."""
    if not is_container(path):
        yield only_cache(open_dumps([path], hints), path)
        return
    with path.open("rb") as file:
        container = Container(file, str(path))
        with prefixed(f"{path}: "):
            container.layout = with_identity(container.layout, hints.identity)
            ids = supplied_ids(token_ids_of(container), hints.token_ids, container.layout.tokens)
        container.token_ids = None if ids is None else ids.numpy()
        yield container


def blocks_in(source: Container | CacheSource, profile: str | None) -> Iterator[KVCache]:
    return decode_blocks(source, FrameDecoder(profile)) if isinstance(source, Container) else blocks_of(source)


def require_token_ids(source: Container | CacheSource, path: Path) -> None:
    if source.token_ids is None:
        raise InputError(f"{path} has no token ids, so its prompt is unknown; give them with --token-ids")


def cache_loader(
    path: Path, hints: DumpHints, profile: str | None
) -> Callable[[Layout, torch.device], Callable[[], KVCache]]:
    """Checks the file's header and loads its profile now, so that a mistake shows before a model is loaded.

    The result readies the profile for a rank's shape and device, and gives a function that reads only those heads.
    """
    decoder, codec = FrameDecoder(profile), None
    with open_source(path, hints) as source:
        require_arranged(source.layout, path)
        require_token_ids(source, path)
        layout = source.layout
        if isinstance(source, Container):
            with source.naming("its header"):
                codec = decoder.codec(source.representation)

    def load(shape: Layout, device: torch.device) -> KVCache:
        with open_source(path, hints) as source:
            part = narrowed(source.layout, shape)
            if isinstance(source, Container):
                return assemble(source, decoder, device, part)
            return source.read(part).to_device(device)

    def ready(shape: Layout, device: torch.device) -> Callable[[], KVCache]:
        if codec:
            codec.warm_up(empty_view(narrowed(layout, shape), device))
        return partial(load, shape, device)

    return ready

"""Whole caches to and from the `.kvc` format, as bytes or as files."""

import os
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import BinaryIO, cast

import torch
from msgspec.structs import replace

from kvcompress.codecs.base import Codec
from kvcompress.codecs.container import Container, write_container
from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.frame_header import Frame
from kvcompress.codecs.frames import (
    FRAME_TOKENS,
    FrameDecoder,
    decode_frame,
    decode_frames,
    encode_frames,
    representation_of,
)
from kvcompress.codecs.framewise import coding_threads, require_backing
from kvcompress.codecs.registry import DEFAULT_CODEC, codec_for
from kvcompress.codecs.transform.profile_home import ProfileLike
from kvcompress.core.cache import CacheSource, KVCache, require_cache
from kvcompress.core.errors import UsageError
from kvcompress.core.files import PathLike, local_path, whole_output
from kvcompress.core.layout import Layout
from kvcompress.core.tensors import usable_device
from kvcompress.core.threads import map_in_threads
from kvcompress.core.view import DenseView
from kvcompress.dumps.formats import warn_if_misnamed
from kvcompress.dumps.forms import without_unused
from kvcompress.kernels import _native

# A file that declares more than this is read through once before its cache is allocated.
_TRUSTED_RATIO = 4
_CPU = torch.device("cpu")


def compress(
    cache: CacheSource,
    codec: str | Codec = DEFAULT_CODEC,
    *,
    profile: ProfileLike | None = None,
    frame_tokens: int = FRAME_TOKENS,
) -> bytes:
    """The contents of a `.kvc` file."""
    require_cache(cache)
    chosen = codec_for(cache.layout, codec, profile)
    output = _native.Output(0 if chosen.lossy else cache.layout.nbytes * 33 // 32)
    write_compressed(cast(BinaryIO, output), cache, chosen, frame_tokens)
    return output.finish()


def decompress(data: Buffer, *, profile: ProfileLike | None = None, device: torch.device | str = "cpu") -> KVCache:
    """The cache in the bytes from `compress`. A lossy one's profile is found in the data folder, unless it is given."""
    if isinstance(data, str | os.PathLike):
        raise UsageError("decompress takes the bytes from compress; load takes a file's name")
    return assemble(Container.of_bytes(data, "the data"), FrameDecoder(profile), device)


def save(
    cache: CacheSource,
    path: PathLike,
    codec: str | Codec = DEFAULT_CODEC,
    *,
    profile: ProfileLike | None = None,
    frame_tokens: int = FRAME_TOKENS,
) -> int:
    """Writes a `.kvc` file, whole or not at all, and returns its size."""
    require_cache(cache)
    warn_if_misnamed(path, ".kvc")
    with whole_output(path) as staged, staged.open("wb") as file:
        return write_compressed(file, cache, codec_for(cache.layout, codec, profile), frame_tokens)


def load(path: PathLike, *, profile: ProfileLike | None = None, device: torch.device | str = "cpu") -> KVCache:
    """Reads a `.kvc` file."""
    if isinstance(path, bytes):
        raise UsageError("load takes a file's name; decompress takes the bytes from compress")
    with local_path(path).open("rb") as file:
        return assemble(Container(file, str(path)), FrameDecoder(profile), device)


def write_compressed(file: BinaryIO, source: CacheSource, codec: Codec, frame_tokens: int = FRAME_TOKENS) -> int:
    """Holds only a few frames in memory at a time. Returns the bytes written."""
    size_with = partial(_write, cast(BinaryIO, _Nowhere()), source, frame_tokens=frame_tokens)
    return _write(file, source, codec.fitted(source.layout.nbytes, size_with), frame_tokens)


class _Nowhere:
    def write(self, data: bytes) -> int:
        return len(data)


def _write(file: BinaryIO, source: CacheSource, codec: Codec, frame_tokens: int) -> int:
    layout, ids = source.layout, source.token_ids
    return write_container(
        file,
        replace(without_unused(layout), lossy=True) if codec.lossy else layout,
        None if ids is None else ids.numpy(),
        representation_of(codec, layout.lossy),
        encode_frames(source, codec, frame_tokens),
    )


def token_ids_of(container: Container) -> torch.Tensor | None:
    return None if container.token_ids is None else torch.from_numpy(container.token_ids)


def decode_blocks(container: Container, decoder: FrameDecoder) -> Iterator[KVCache]:
    """Holds only a few frames at a time."""

    def decode(numbered: tuple[int, tuple[Frame, Codec]]) -> KVCache:
        number, job = numbered
        with container.naming(f"frame {number}"):
            return decode_frame(*job)

    jobs = _frames_with_codecs(container, decoder)
    if first := next(jobs, None):
        threads = coding_threads(first[1], _CPU, container.layout.nbytes)
        yield from map_in_threads(decode, enumerate(chain([first], jobs)), threads)


def require_backed(container: Container, decoder: FrameDecoder) -> None:
    """Raises unless the file's frames could hold what its header declares. Comes before room is made for that."""
    if container.layout.nbytes > _TRUSTED_RATIO * container.stored_bytes:
        for number, job in enumerate(_frames_with_codecs(container, decoder)):
            with container.naming(f"frame {number}"):
                require_backing(*job)


def assemble(
    container: Container, decoder: FrameDecoder, device: torch.device | str, part: Layout | None = None
) -> KVCache:
    """The file's cache, or the layers and heads of it that `part` has."""
    require_backed(container, decoder)
    cache = KVCache.empty(part or container.layout, token_ids_of(container), usable_device(device))
    with closing(decode_frames(_frames_with_codecs(container, decoder), DenseView(cache))) as statuses:
        for number, fault in enumerate(statuses):
            if fault:
                with container.naming(f"frame {number}"):
                    raise fault
    return cache


def _frames_with_codecs(container: Container, decoder: FrameDecoder) -> Iterator[tuple[Frame, Codec]]:
    for number, frame in enumerate(container.frames()):
        with container.naming(f"frame {number}"):
            codec = decoder.codec(frame.representation)
        yield frame, codec

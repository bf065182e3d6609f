"""`none`: the values' own bytes."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kvcompress.codecs.base import DirectCodec
from kvcompress.codecs.entropy import Buffer
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import FormatError
from kvcompress.core.layout import Layout
from kvcompress.core.streams import has_streams
from kvcompress.core.tensors import bits_of


class RawCodec(DirectCodec):
    name = "none"

    def least_bytes(self, layout: Layout) -> int:
        return layout.nbytes

    def encode_pieces(self, block: KVCache) -> list[Buffer]:
        pieces: list[Buffer] = []
        for words in map(bits_of, block.parts()):
            # A run of a longer cache's tokens is contiguous within each head.
            stretches = words if words.ndim == 3 and not words.flags.c_contiguous else [words]
            pieces += (np.ascontiguousarray(stretch).data.cast("B") for stretch in stretches)
        return pieces

    def decode_into(self, payload: memoryview, layout: Layout, target: KVCache) -> None:
        if len(payload) != layout.nbytes:
            raise FormatError(f"its payload has {len(payload)} bytes instead of {layout.nbytes}")
        with whole_on_host(layout, target) as block:
            at = 0
            for words in map(bits_of, block.parts()):
                np.copyto(words, np.ndarray(words.shape, words.dtype, payload, at))
                at += words.nbytes


@contextmanager
def whole_on_host(layout: Layout, target: KVCache) -> Iterator[KVCache]:
    """A block to fill, with contiguous heads. It is `target` itself if that will do, and is otherwise copied there."""
    is_plain = all(
        t.is_cpu and (t.stride()[1:] == (t.shape[2], 1) if t.ndim == 3 else t.is_contiguous()) for t in target.parts()
    )
    if is_plain and target.layout.layers == layout.layers:
        yield target
    else:
        yield (block := KVCache.empty(layout, pinned=has_streams(target.device)))
        target.write(block)

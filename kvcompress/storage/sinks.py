"""What a reader can fill: a cache, or the frames of a `.kvc` file."""

import torch
from msgspec.structs import replace

from kvcompress.codecs.frames import decode_frame_into
from kvcompress.codecs.lossless import LosslessCodec
from kvcompress.codecs.records import Pieces
from kvcompress.core.cache import KVCache
from kvcompress.core.host_cache import for_frames
from kvcompress.core.layout import Layout
from kvcompress.core.progress import Advance
from kvcompress.storage.entries import Entry
from kvcompress.storage.formats import FULL, STATE, Piece
from kvcompress.storage.matching import Copy, Match, first_needed
from kvcompress.storage.reader import Sink


def layout_of(match: Match, shape: Layout) -> Layout:
    """What a match restores of `shape`: all of a model's cache, or some of its layers and heads."""
    layers = {
        index: replace(
            layer,
            tokens=match.tokens - first_needed(layer.window or FULL, match.tokens) if layer.tensors else 0,
            states=layer.states if match.tokens else (),
        )
        for index, layer in shape.layers.items()
    }
    lossy = any(copy.format.lossy for copy in match.copies)
    return replace(shape, start=0, end=match.tokens, layers=layers, lossy=lossy)


class CacheSink:
    def __init__(self, shape: Layout, device: torch.device) -> None:
        self._shape, self.device = shape, device
        self._cache = KVCache([])

    def expect(self, match: Match) -> None:
        old, self._cache = self._cache, for_frames(KVCache.empty(layout_of(match, self._shape), device=self.device))
        if old.tokens:
            self._cache.write(old)

    def take(self, copy: Copy, entry: Entry) -> None:
        codec = LosslessCodec() if copy.piece.kind == STATE else copy.format.codec
        for frame in entry.frames:
            if frame.layout.start < self._cache.tokens or copy.piece.kind == STATE:
                decode_frame_into(frame, codec, self._cache)

    def result(self, match: Match, token_ids: torch.Tensor) -> KVCache:
        return KVCache.of(layout_of(match, self._shape), self._cache.layers, token_ids[: match.tokens].clone())


class FrameSink:
    """Keeps the frames as they are stored."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        self._entries: dict[tuple[Piece, object], dict[int, Entry]] = {}

    def expect(self, match: Match) -> None:
        pass

    def take(self, copy: Copy, entry: Entry) -> None:
        first_layer = min(entry.frames[0].layout.layers)
        self._entries.setdefault((copy.piece, copy.format), {})[first_layer] = entry

    def frames(self, match: Match) -> list[Pieces]:
        by_layer = (self._entries[copy.piece, copy.format] for copy in match.copies)
        entries = (found[layer] for found in by_layer for layer in sorted(found))
        return [[frame] for entry in entries for frame in entry.packed_frames]


class WatchedSink:
    """Reports the raw bytes that another sink has taken."""

    def __init__(self, sink: Sink, advance: Advance) -> None:
        self._sink, self._advance, self.device = sink, advance, sink.device

    def expect(self, match: Match) -> None:
        self._sink.expect(match)

    def take(self, copy: Copy, entry: Entry) -> None:
        self._sink.take(copy, entry)
        self._advance(sum(frame.layout.nbytes for frame in entry.frames))

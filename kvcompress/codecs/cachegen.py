"""`cachegen`: CacheGen's quantiser as LMCache ships it, on our entropy coder. https://arxiv.org/abs/2310.07240"""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from msgspec import Meta
from numpy.typing import NDArray

from kvcompress.codecs.base import Codec, Settings
from kvcompress.codecs.entropy import MAX_SYMBOLS, EntropyCoder, Runs, frequencies_from, zigzag
from kvcompress.codecs.payload import PayloadReader, deflate, inflate, pack_tables, read_tables, section
from kvcompress.codecs.tensorwise import in_units, pack_scales, read_scales, scale_above
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import FormatError, MismatchError, UsageError
from kvcompress.core.layout import LayerLayout, Layout
from kvcompress.core.tensors import rounded_to

# The largest symbol in a model's first layers, and in the rest. `default` is LMCache's.
_TOPS = {"fine": (15, 15), "default": (15, 7), "small": (7, 5)}
_FIRST_KEY_LAYERS, _FIRST_VALUE_LAYERS, _FEWEST_LAYERS = 10, 2, 10

# A channel is centred, and shares a table with the channels of its frame whose mean and spread are like its own.
_MEAN_CLASSES, _SPREAD_CLASSES = 3, 24


class CacheGenSettings(Settings, frozen=True):
    preset: Literal["fine", "default", "small"] = "default"
    tp: Annotated[int, Meta(ge=1, le=4096)] = 1


class _Part(NamedTuple):
    """The heads of one tensor that one rank would hold, and so share each token's scale."""

    values: torch.Tensor  # [heads, tokens, width]
    top: int


class CacheGenCodec(Codec):
    name = "cachegen"
    lossy = True
    settings_type = CacheGenSettings

    def layer_groups(self, layout: Layout) -> list[tuple[int, ...]]:
        for index, layer in layout.layers.items():
            if layer.total_heads % self.settings.tp and self.settings.tp % layer.total_heads:
                raise MismatchError(
                    f"layer {index}'s {layer.total_heads} heads cannot be divided by tp={self.settings.tp}"
                )
        return super().layer_groups(layout)

    def encode(self, block: KVCache) -> bytes:
        peaks, channels = [], []
        for part in self._parts(block):
            values = part.values.cpu().double()
            peaks.append(scale_above(values.abs().amax((0, 2), keepdim=True)))
            channels.append((in_units(values, peaks[-1]) * part.top).round().mT.flatten(0, 1).int())
        symbols = torch.cat(channels).numpy()
        centres = symbols.mean(1).round().astype(np.int8)
        centred = symbols - centres[:, None]

        used, tables = np.unique(_classes_of(centred), return_inverse=True)
        cells = tables[:, None] * MAX_SYMBOLS + np.minimum(zigzag(centred), MAX_SYMBOLS - 1)
        counts = np.bincount(cells.ravel(), minlength=len(used) * MAX_SYMBOLS).reshape(-1, MAX_SYMBOLS)
        frequencies = frequencies_from(counts + 1e-9)  # every table ends in the same escape
        side = deflate(centres.tobytes() + tables.astype(np.uint8).tobytes())
        stream = EntropyCoder(frequencies).encode(centred, Runs.of(tables, block.tokens))
        return b"".join([*map(pack_scales, peaks), *section(side), *pack_tables(frequencies), stream])

    def decode(self, payload: memoryview, layout: Layout, device: torch.device) -> KVCache:
        block, reader = KVCache.empty(layout), PayloadReader(payload)
        parts = list(self._parts(block))
        peaks = [read_scales(reader, (layout.tokens, 1)) for _ in parts]
        counts = [len(part.values) * part.values.shape[2] for part in parts]
        side = PayloadReader(inflate(reader.section(), 2 * sum(counts)))
        centres, tables = side.array("i1", sum(counts)), side.array("u1", sum(counts))
        try:
            coder = EntropyCoder(read_tables(reader, _MEAN_CLASSES * _SPREAD_CLASSES))
            centred = coder.decode(reader.rest(), Runs.of(tables, layout.tokens)).reshape(-1, layout.tokens)
        except UsageError as error:  # the tables came from the payload too
            raise FormatError(str(error)) from None
        symbols = torch.from_numpy(centred + centres[:, None].astype(np.float64)).split(counts)
        for (values, top), peak, channels in zip(parts, peaks, symbols, strict=True):
            values.copy_(rounded_to(channels.unflatten(0, (len(values), -1)).mT / top * peak, values.dtype))
        return block.to_device(device)

    def _parts(self, block: KVCache) -> Iterator[_Part]:
        early, late = _TOPS[self.settings.preset]
        for index, layer in block.layers.items():
            for name, tensor in sorted(layer.tensors.items()):
                first_layers = _FIRST_KEY_LAYERS if name == "key" else _FIRST_VALUE_LAYERS
                top = early if index < first_layers or block.layout.num_layers < _FEWEST_LAYERS else late
                yield from (_Part(heads, top) for heads in tensor.split(self._by_rank(block.layout.layers[index])))

    def _by_rank(self, layer: LayerLayout) -> list[int]:
        """How many of the layer's heads each rank would hold."""
        ranks = np.array(layer.head_range) * self.settings.tp // layer.total_heads
        return [int(count) for count in np.unique(ranks, return_counts=True)[1]]


def _classes_of(centred: NDArray[np.int32]) -> NDArray[np.int64]:
    """For `[channels, tokens]` symbols whose means are within a half of zero."""
    means = np.clip((centred.mean(1) + 0.5) * _MEAN_CLASSES, 0, _MEAN_CLASSES - 1).astype(np.int64)
    spreads = np.clip(4 * np.log2(0.25 + centred.std(1)) + 8, 0, _SPREAD_CLASSES - 1).astype(np.int64)
    return np.asarray(spreads * _MEAN_CLASSES + means)

"""`none`: the values' own bytes."""

import numpy as np
import torch

from kvcompress.codecs.base import Codec
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import FormatError
from kvcompress.core.layout import Layout
from kvcompress.core.tensors import bytes_of


class RawCodec(Codec):
    name = "none"

    def encode(self, block: KVCache) -> bytes:
        return b"".join(bytes_of(tensor) for tensor in block.parts())

    def decode(self, payload: memoryview, layout: Layout, device: torch.device) -> KVCache:
        if len(payload) != layout.nbytes:
            raise FormatError(f"its payload has {len(payload)} bytes instead of {layout.nbytes}")
        block, data, at = KVCache.empty(layout), np.frombuffer(payload, np.uint8), 0
        for tensor in block.parts():
            np.asarray(bytes_of(tensor))[:] = data[at : at + tensor.nbytes]
            at += tensor.nbytes
        return block.to_device(device)

"""`zstd`: the values' own bytes through Zstandard, as a general-purpose baseline."""

from typing import Annotated

import torch
import zstandard
from msgspec import Meta

from kvcompress.codecs.base import Codec, Settings
from kvcompress.codecs.payload import inflate
from kvcompress.codecs.raw import RawCodec
from kvcompress.core.cache import KVCache
from kvcompress.core.layout import Layout


class ZstdSettings(Settings, frozen=True):
    level: Annotated[int, Meta(ge=1, le=22)] = 1


class ZstdCodec(Codec):
    name = "zstd"
    settings_type = ZstdSettings

    def encode(self, block: KVCache) -> bytes:
        return zstandard.compress(RawCodec().encode(block), self.settings.level)

    def decode(self, payload: memoryview, layout: Layout, device: torch.device) -> KVCache:
        return RawCodec().decode(memoryview(inflate(payload, layout.nbytes)), layout, device)

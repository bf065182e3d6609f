"""What the quantisers share: they code one tensor at a time, on the host, with packed integers and 16-bit scales."""

from abc import abstractmethod

import numpy as np
import torch

from kvcompress.codecs.base import Codec
from kvcompress.codecs.payload import PayloadReader
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import FormatError
from kvcompress.core.layout import Layout
from kvcompress.core.tensors import bytes_of, rounded_to

Shape = tuple[int, ...]

_LARGEST_SCALE = torch.finfo(torch.bfloat16).max


class TensorwiseCodec(Codec):
    """Values are float64, so that no difference of two finite ones overflows."""

    lossy = True

    @abstractmethod
    def encode_tensor(self, name: str, values: torch.Tensor) -> list[bytes]:
        """`values` is `[heads, tokens, width]`."""

    @abstractmethod
    def decode_tensor(self, name: str, reader: PayloadReader, shape: Shape) -> torch.Tensor: ...

    def least_bytes(self, layout: Layout) -> int:
        return layout.values // 8

    def encode(self, block: KVCache) -> bytes:
        tensors = (named for layer in block.layers.values() for named in sorted(layer.tensors.items()))
        return b"".join(piece for name, tensor in tensors for piece in self.encode_tensor(name, tensor.cpu().double()))

    def decode(self, payload: memoryview, layout: Layout, device: torch.device) -> KVCache:
        block, reader = KVCache.empty(layout), PayloadReader(payload)
        for layer in block.layers.values():
            for name, tensor in sorted(layer.tensors.items()):
                tensor.copy_(rounded_to(self.decode_tensor(name, reader, tuple(tensor.shape)), tensor.dtype))
        reader.finish()
        return block.to_device(device)


def pack_bits(codes: torch.Tensor, bits: int) -> bytes:
    """Integers below `2**bits`, lowest bit first."""
    flat = codes.to(torch.uint8).reshape(-1, 1).numpy()
    return np.packbits(np.unpackbits(flat, 1, bits, "little"), bitorder="little").tobytes()


def read_bits(reader: PayloadReader, shape: Shape, bits: int) -> torch.Tensor:
    count = int(np.prod(shape))
    planes = np.unpackbits(reader.array("u1", -(-count * bits // 8)), count=count * bits, bitorder="little")
    return torch.from_numpy(np.packbits(planes.reshape(count, bits), 1, "little")).view(shape).double()


def scale_above(values: torch.Tensor) -> torch.Tensor:
    """The nearest bfloat16 numbers that are no smaller, so that a range built on them clips nothing."""
    rounded = values.clamp(-_LARGEST_SCALE, _LARGEST_SCALE).bfloat16()
    above = torch.nextafter(rounded, torch.full_like(rounded, _LARGEST_SCALE))
    return torch.where(rounded < values, above, rounded).double()


def pack_scales(scales: torch.Tensor) -> bytes:
    return bytes(bytes_of(rounded_to(scales, torch.bfloat16)))


def read_scales(reader: PayloadReader, shape: Shape) -> torch.Tensor:
    words = reader.array("<i2", int(np.prod(shape))).astype(np.int16)
    scales = torch.from_numpy(words).view(torch.bfloat16).view(shape).double()
    if not scales.isfinite().all():
        raise FormatError("one of its scales is not finite")
    return scales


def in_units(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`values / scales`, where a scale of zero belongs to values of zero."""
    return values / torch.where(scales == 0, 1, scales)

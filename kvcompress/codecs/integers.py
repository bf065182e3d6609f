"""`int8` and `int4`: symmetric rounding, with a scale for each head of each token."""

from typing import ClassVar

import torch

from kvcompress.codecs.payload import PayloadReader
from kvcompress.codecs.tensorwise import (
    Shape,
    TensorwiseCodec,
    in_units,
    pack_bits,
    pack_scales,
    read_bits,
    read_scales,
    scale_above,
)


class Int8Codec(TensorwiseCodec):
    name = "int8"
    bits: ClassVar[int] = 8

    @property
    def _top(self) -> int:
        return (1 << self.bits - 1) - 1

    def encode_tensor(self, name: str, values: torch.Tensor) -> list[bytes]:
        steps = scale_above(values.abs().amax(2, keepdim=True) / self._top)
        return [pack_scales(steps), pack_bits(in_units(values, steps).round() + self._top, self.bits)]

    def decode_tensor(self, name: str, reader: PayloadReader, shape: Shape) -> torch.Tensor:
        steps = read_scales(reader, (*shape[:2], 1))
        return (read_bits(reader, shape, self.bits) - self._top) * steps


class Int4Codec(Int8Codec):
    name = "int4"
    bits = 4

"""`fp8`: what an engine's fp8 cache holds. https://arxiv.org/abs/2209.05433"""

from math import ceil, log2
from typing import Literal

import torch

from kvcompress.codecs.base import Settings
from kvcompress.codecs.payload import PayloadReader
from kvcompress.codecs.tensorwise import Shape, TensorwiseCodec
from kvcompress.core.errors import FormatError
from kvcompress.core.tensors import bytes_of

_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Fp8Settings(Settings, frozen=True):
    preset: Literal["e4m3", "e5m2"] = "e4m3"


class Fp8Codec(TensorwiseCodec):
    name = "fp8"
    settings_type = Fp8Settings

    def encode_tensor(self, name: str, values: torch.Tensor) -> list[bytes]:
        dtype = _TYPES[self.settings.preset]
        # A plain cast, unless that would clip.
        exponent = ceil(log2(max(float(values.abs().max()) / torch.finfo(dtype).max, 1)))
        return [bytes([exponent]), bytes(bytes_of((values / 2.0**exponent).to(dtype)))]

    def decode_tensor(self, name: str, reader: PayloadReader, shape: Shape) -> torch.Tensor:
        exponent, codes = reader.number("u1"), reader.array("u1", torch.Size(shape).numel())
        values = torch.tensor(codes).view(_TYPES[self.settings.preset]).view(shape).double()
        if not values.isfinite().all():
            raise FormatError("one of its values is not finite")
        return torch.mul(values, 2.0**exponent)

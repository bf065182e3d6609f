"""`kivi`: asymmetric rounding, of keys by channel and of values by token. https://arxiv.org/abs/2402.02750"""

from typing import Annotated

import torch
from msgspec import Meta

from kvcompress.codecs.base import Settings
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


class KiviSettings(Settings, frozen=True):
    bits: Annotated[int, Meta(ge=2, le=8)] = 4
    group: Annotated[int, Meta(ge=2, le=4096)] = 32
    window: Annotated[int, Meta(ge=0, lt=2**31)] = 0


class KiviCodec(TensorwiseCodec):
    name = "kivi"
    settings_type = KiviSettings

    @property
    def exact_tokens(self) -> int:
        return int(self.settings.window)

    def encode_tensor(self, name: str, values: torch.Tensor) -> list[bytes]:
        axis, top = _axis_of(name), 2**self.settings.bits - 1
        groups = values.split(self.settings.group, axis)
        lows = -scale_above(-torch.stack([group.amin(axis) for group in groups], axis))
        steps = scale_above((torch.stack([group.amax(axis) for group in groups], axis) - lows) / top)
        low, step = (self._for_each_value(numbers, axis, values.shape[axis]) for numbers in (lows, steps))
        codes = in_units(values - low, step).round().clamp(0, top)
        return [pack_scales(lows), pack_scales(steps), pack_bits(codes, self.settings.bits)]

    def decode_tensor(self, name: str, reader: PayloadReader, shape: Shape) -> torch.Tensor:
        axis = _axis_of(name)
        groups = (*shape[:axis], -(-shape[axis] // self.settings.group), *shape[axis + 1 :])
        low, step = (self._for_each_value(read_scales(reader, groups), axis, shape[axis]) for _ in range(2))
        return read_bits(reader, shape, self.settings.bits) * step + low

    def _for_each_value(self, numbers: torch.Tensor, axis: int, length: int) -> torch.Tensor:
        return numbers.index_select(axis, torch.arange(length) // self.settings.group)


def _axis_of(name: str) -> int:
    """The one that a group runs along."""
    return 1 if name == "key" else 2

"""`turboquant`: a random rotation, then the best scalar codebook for it. https://arxiv.org/abs/2504.19874"""

import hashlib
from functools import lru_cache
from typing import Annotated

import numpy as np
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
from kvcompress.core.errors import MismatchError
from kvcompress.core.layout import Layout

# Part of the format: a decoder must arrive at the same codebook.
_GRID, _ROUNDS = 2**16, 200
# A rotation's size goes with the square of the width.
_WIDEST = 1024


class TurboQuantSettings(Settings, frozen=True):
    bits: Annotated[int, Meta(ge=1, le=8)] = 4
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0


class TurboQuantCodec(TensorwiseCodec):
    name = "turboquant"
    settings_type = TurboQuantSettings

    def layer_groups(self, layout: Layout) -> list[tuple[int, ...]]:
        if any(tensor.width > _WIDEST for layer in layout.layers.values() for tensor in layer.tensors):
            raise MismatchError(f"turboquant takes heads of at most {_WIDEST} channels")
        return super().layer_groups(layout)

    def least_bytes(self, layout: Layout) -> int:
        self.layer_groups(layout)
        return super().least_bytes(layout)

    def encode_tensor(self, name: str, values: torch.Tensor) -> list[bytes]:
        width, bits = values.shape[2], self.settings.bits
        sizes, levels = scale_above(values.square().mean(2, keepdim=True).sqrt()), codebook(width, bits)
        rotated = in_units(values, sizes) @ _rotation(width, self.settings.seed)
        return [pack_scales(sizes), pack_bits(torch.bucketize(rotated, (levels[1:] + levels[:-1]) / 2), bits)]

    def decode_tensor(self, name: str, reader: PayloadReader, shape: Shape) -> torch.Tensor:
        sizes, codes = read_scales(reader, (*shape[:2], 1)), read_bits(reader, shape, self.settings.bits).long()
        return codebook(shape[2], self.settings.bits)[codes] @ _rotation(shape[2], self.settings.seed).T * sizes


@lru_cache(maxsize=8)
def _rotation(width: int, seed: int) -> torch.Tensor:
    """`[width, width]`, drawn from a hash: a library's generator may change between versions."""
    words = np.frombuffer(hashlib.shake_256(f"turboquant {seed}".encode()).digest(4 * width * width), "<u4")
    rotation, triangle = torch.linalg.qr(torch.special.ndtri(torch.tensor((words + 0.5) / 2**32)).view(width, width))
    return torch.mul(rotation, triangle.diagonal().sign())


@lru_cache(maxsize=8)
def codebook(width: int, bits: int) -> torch.Tensor:
    """Lloyd and Max's `[2**bits]` levels for one coordinate of a random vector whose root mean square is 1."""
    # The coordinate is sqrt(width) * -cos(angle), and the angle's density goes with sin(angle) ** (width - 2).
    angles = np.linspace(0, np.pi, _GRID + 1)
    edges, middles = -np.sqrt(width) * np.cos(angles), (angles[1:] + angles[:-1]) / 2
    points, masses = (edges[1:] + edges[:-1]) / 2, np.sin(middles) ** max(width - 2, 0)
    mass, moment, spacing = (
        np.cumsum(np.append(0, terms)) for terms in (masses, masses * points, np.cbrt(masses * np.diff(edges) ** 2))
    )
    # It starts from the levels that are best as their number grows, which are nearly right already.
    levels = np.interp((np.arange(2**bits) + 0.5) / 2**bits * spacing[-1], spacing, edges)
    for _ in range(_ROUNDS):
        bounds = np.concatenate([edges[:1], (levels[1:] + levels[:-1]) / 2, edges[-1:]])
        levels = np.diff(np.interp(bounds, edges, moment)) / np.diff(np.interp(bounds, edges, mass))
    return torch.from_numpy(levels)

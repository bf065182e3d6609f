"""The ways in which engines arrange one layer's blocks, each as views of one shape. docs/vllm.md lists them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs import _native
from kvcompress.codecs.kernels import active_kernel, casts_natively
from kvcompress.connectors.paged.places import Move
from kvcompress.core.dtypes import dtype_name
from kvcompress.core.errors import InputError, UnsupportedError
from kvcompress.core.streams import has_streams
from kvcompress.core.tensors import as_integers, bits_of, rounded_to

Pair = Sequence[torch.Tensor]
Scale = float | torch.Tensor


class PagedTensor(NamedTuple):
    """`pages` is a `[blocks, heads, block size, width]` view of the engine's own memory.

    A value is what is stored times `scale`, `[1 or heads, 1, 1]`. Our channel i is the engine's `channels[i]`.
    """

    pages: torch.Tensor
    scale: torch.Tensor | None = None
    channels: torch.Tensor | None = None

    def read(self, moves: Sequence[Move], values: torch.Tensor) -> torch.Tensor:
        """Fills and returns `[heads, tokens, width]`, of any float type and device. Work on a GPU is only queued."""
        is_plain = self.scale is None and self.channels is None and values.device == self.pages.device
        if is_plain and (values.dtype == self.pages.dtype or self._is_native(values.dtype)):
            self._copy(moves, values, to_pages=False)
            return values
        self._copy(moves, stored := self.pages.new_empty(values.shape), to_pages=False)
        if self.channels is not None:
            stored = as_integers(stored)[..., self.channels].view(stored.dtype)
        stored = rounded_to(stored if self.scale is None else stored.float() * self.scale, values.dtype)
        return values.copy_(stored, non_blocking=has_streams(stored.device))

    def write(self, moves: Sequence[Move], values: torch.Tensor) -> None:
        """`values` is `[heads, tokens, width]`, of any float type and device."""
        values = values.to(self.pages.device)
        if self.scale is not None:
            values = values.float() / self.scale
        if not self._is_native(values.dtype):
            values = rounded_to(values, self.pages.dtype)
        if self.channels is not None:
            values = as_integers(values)[..., self.channels.argsort()].view(values.dtype)
        self._copy(moves, values, to_pages=True)

    def _is_native(self, dtype: torch.dtype) -> bool:
        return self.pages.is_cpu and (dtype == self.pages.dtype or casts_natively(dtype, self.pages.dtype))

    def _copy(self, moves: Sequence[Move], values: torch.Tensor, to_pages: bool) -> None:
        if self.pages.is_cpu:
            return _copy_on_host(bits_of(self.pages), bits_of(values), moves, to_pages)
        pages, bits = as_integers(self.pages), as_integers(values)
        for tokens, blocks, offsets in moves:
            ours = bits[:, tokens]
            ours = (ours.unflatten(1, (len(blocks), -1)) if isinstance(offsets, slice) else ours).transpose(0, 1)
            if to_pages:
                pages[blocks, :, offsets] = ours
            else:
                ours.copy_(pages[blocks, :, offsets])


def _copy_on_host(pages: NDArray[Any], values: NDArray[Any], moves: Sequence[Move], to_pages: bool) -> None:
    """With any transposition and cast, in one pass."""
    for tokens, blocks, offsets in moves:
        for numbers, places, slots in _by_offset(blocks.numpy(), offsets):
            ours = values[:, tokens].reshape(len(values), len(blocks), -1, values.shape[2]).swapaxes(0, 1)
            paged, plain = (pages[:, :, slots], numbers), (ours, places)
            source, target = (plain, paged) if to_pages else (paged, plain)
            _native.copy_blocks(active_kernel(), *source, *target)


def _by_offset(
    blocks: NDArray[np.int64], offsets: slice | torch.Tensor
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], slice]]:
    """The blocks that have the same slots filled, their places among `blocks`, and those slots."""
    if isinstance(offsets, slice):
        yield blocks, np.arange(len(blocks)), offsets
        return
    for offset in np.unique(offsets.numpy()):
        places = np.flatnonzero(offsets.numpy() == offset)
        yield blocks[places], places, slice(offset, offset + 1)


@dataclass(frozen=True, eq=False)
class PagedLayer:
    """One rank's heads of a layer. Layers of one `group` share a block table."""

    tensors: Mapping[str, PagedTensor]
    first_head: int = 0
    total_heads: int | None = None
    window: int | None = None
    group: int = 0

    @property
    def pages(self) -> torch.Tensor:
        return self.tensors["key"].pages


def _side_by_side(pages: torch.Tensor, key_width: int | None) -> Pair:
    return pages.tensor_split([pages.shape[3] // 2 if key_width is None else key_width], 3)


def _cpu(pages: torch.Tensor, _: int | None) -> Pair:
    blocks, heads, size, both = pages.shape
    key, value = pages.view(blocks, heads, 2, size, both // 2).unbind(2)
    return key.view(blocks, heads, both // 2, size).mT, value


def _latent(pages: torch.Tensor, key_width: int | None) -> Pair:
    if key_width is None:
        raise ValueError("key_width must give the latent's width")
    return _side_by_side(pages[:, None] if pages.ndim == 3 else pages, key_width)


def _token_major(pair: Pair) -> Pair:
    return [pages.transpose(1, 2) for pages in pair]


_VIEWS: dict[str, Callable[..., Pair]] = {
    "cpu": _cpu,
    "gpu": _side_by_side,
    "gpu-kv-first": lambda pages, _: _token_major(pages.unbind(0)),
    "gpu-blocks-first": lambda pages, _: _token_major(pages.unbind(1)),
    "latent": _latent,
    "tpu-head-major": lambda pair, _: [pages.transpose(0, 1) for pages in pair],
    "tpu-block-major": lambda pair, _: _token_major(pair),
}
LAYOUTS = tuple(_VIEWS)


def paged_layer(
    layout: str,
    memory: torch.Tensor | Pair,
    *,
    key_width: int | None = None,
    scales: tuple[Scale, Scale] = (1.0, 1.0),
    channels: Mapping[str, torch.Tensor] | None = None,
    first_head: int = 0,
    total_heads: int | None = None,
    window: int | None = None,
    group: int = 0,
) -> PagedLayer:
    """`layout` is one of `LAYOUTS`, and follows from the attention backend: shapes alone do not tell them apart.

    `memory` is the engine's tensor, or its keys and values where it keeps them apart, viewed as their float type.
    `scales` are the keys' and the values', each one number or one for each head. `channels` gives, by tensor name,
    the engine's channel for each of Transformers'.
    """
    if layout not in _VIEWS:
        raise UnsupportedError(f"unknown paged layout {layout!r}; choose from {', '.join(LAYOUTS)}")
    try:
        key, value = _VIEWS[layout](memory, key_width)
        if key.ndim != 4 or key.shape[:3] != value.shape[:3] or not (key.numel() and value.numel()):
            raise ValueError("keys and values must each have blocks, heads, tokens and channels")
    except (AttributeError, IndexError, RuntimeError, ValueError) as error:
        shape = list(memory.shape) if isinstance(memory, torch.Tensor) else [list(part.shape) for part in memory]
        raise InputError(f"memory of shape {shape} does not have the {layout} layout: {error}") from None

    tensors = {}
    for name, pages, scale in zip(("key", "value"), (key, value), scales, strict=True):
        dtype_name(pages.dtype)  # raises for bytes that were not viewed as floats
        order = (channels or {}).get(name)
        if order is not None and sorted(order.tolist()) != list(range(pages.shape[3])):
            raise InputError(f"the {name}'s channels must name each of its {pages.shape[3]} once")
        tensors[name] = PagedTensor(pages, _checked(scale, pages), None if order is None else order.to(pages.device))
    return PagedLayer(tensors, first_head, total_heads, window, group)


def _checked(scale: Scale, pages: torch.Tensor) -> torch.Tensor | None:
    numbers = torch.as_tensor(scale, dtype=torch.float32).reshape(-1, 1, 1)
    if len(numbers) not in (1, pages.shape[1]) or not (numbers.isfinite() & (numbers > 0)).all():
        raise InputError(f"a scale must be one positive number, or one for each of the {pages.shape[1]} heads")
    return None if (numbers == 1).all() else numbers.to(pages.device)

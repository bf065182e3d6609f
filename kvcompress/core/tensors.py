"""Conversions between tensors, their bits and other float types."""

from typing import Any

import torch
from numpy.typing import NDArray

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the tensor's bits. Torch can index these on every device, unlike some float types."""
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])


def bits_of(tensor: torch.Tensor) -> NDArray[Any]:
    """The tensor's bits as integers of the same shape. For a CPU tensor, the array shares its memory."""
    return as_integers(tensor).cpu().numpy()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The tensor's bytes in row-major order. For a contiguous CPU tensor, they are its own memory."""
    return bits_of(tensor.contiguous()).reshape(-1).data.cast("B")


def rounded_to(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts, saturating finite values where `dtype` would turn them into infinity or NaN."""
    if tensor.dtype == dtype:
        return tensor
    largest = torch.finfo(dtype).max
    if largest < torch.finfo(tensor.dtype).max:
        tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
        tensor = torch.where(tensor.isinf(), tensor, tensor.clamp(-largest, largest))
    return tensor.to(dtype)


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.element_size() == 1:  # torch has no reductions over fp8
        tensor = tensor.to(torch.bfloat16)
    return tensor.numel() == 0 or all(bool(extreme.isfinite()) for extreme in tensor.aminmax())

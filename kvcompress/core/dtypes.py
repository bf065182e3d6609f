"""The float types that a cache may have, by name, so that layouts can be read without torch."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from kvcompress.core.errors import InputError, UsageError

if TYPE_CHECKING:
    import torch


class FloatType(NamedTuple):
    size: int
    mantissa_bits: int
    safetensors_name: str


FLOAT_TYPES = {
    "float32": FloatType(4, 23, "F32"),
    "bfloat16": FloatType(2, 7, "BF16"),
    "float16": FloatType(2, 10, "F16"),
    "float8_e4m3fn": FloatType(1, 3, "F8_E4M3"),
    "float8_e5m2": FloatType(1, 2, "F8_E5M2"),
    "float8_e4m3fnuz": FloatType(1, 3, "F8_E4M3FNUZ"),
    "float8_e5m2fnuz": FloatType(1, 2, "F8_E5M2FNUZ"),
}
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "float8_e4m3fn"}


@cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in FLOAT_TYPES:
        raise InputError(f"a cache cannot hold {name}; use one of {', '.join(FLOAT_TYPES)}")
    return name


@cache
def torch_dtype(name: str) -> torch.dtype:
    import torch

    full_name = _SHORT_NAMES.get(name.lower(), name.lower().removeprefix("torch."))
    if full_name not in FLOAT_TYPES:
        raise UsageError(f"unknown dtype {name!r}; use one of {', '.join([*FLOAT_TYPES, *_SHORT_NAMES])}")
    dtype: torch.dtype = getattr(torch, full_name)
    return dtype

"""A profile's weighting and bases, fused into one matrix for each group and direction when first needed."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs import _native
from kvcompress.codecs.kernels import active_kernel
from kvcompress.core.streams import finish_stream

Made = TypeVar("Made")

# For each layer of a group, the columns of a row that are wanted.
Columns = tuple[range, ...]

_CPU = torch.device("cpu")


class Matrix(NamedTuple):
    """`mean` is `[width]`, and `weights` is `[components, width]`."""

    mean: torch.Tensor
    weights: torch.Tensor


class NativeAnalysis(NamedTuple):
    """`weights` takes `(row - mean) * evening`, in which an error costs alike in every column."""

    mean: NDArray[np.float32]
    evening: NDArray[np.float32]
    weights: _native.DenseWeights


class NativeSynthesis(NamedTuple):
    mean: NDArray[np.float32]
    weights: _native.SparseWeights


class Matrices:
    """Safe to share between threads."""

    def __init__(self, groups: Sequence[Sequence[int]], tensors: Mapping[str, torch.Tensor]) -> None:
        self._groups, self._tensors = groups, tensors
        self._made: dict[object, Any] = {}
        self._making = threading.Lock()

    def analysis(self, group: int, device: torch.device) -> Matrix:
        """Coefficients are `weights @ (row - mean)`."""
        return self._kept(("analysis", group, device), lambda: self._fuse(group, device, None))

    def synthesis(self, group: int, device: torch.device, columns: Columns) -> Matrix:
        """Those columns of a row are `coefficients @ weights + mean`."""
        return self._kept(("synthesis", group, device, columns), lambda: self._fuse(group, device, columns))

    def native_analysis(self, group: int) -> NativeAnalysis:
        def make() -> NativeAnalysis:
            mean, weights = self._fuse(group, _CPU, None)
            evening = weights.norm(dim=0).clamp_min(1e-30)
            packed = _native.DenseWeights(active_kernel(), weights.div_(evening).numpy())
            return NativeAnalysis(mean.numpy(), evening.numpy(), packed)

        return self._kept(("analysis", group), make)

    def native_synthesis(self, group: int, columns: Columns) -> NativeSynthesis:
        def make() -> NativeSynthesis:
            mean, weights = self._fuse(group, _CPU, columns)
            return NativeSynthesis(mean.numpy(), _native.SparseWeights(active_kernel(), weights.T.contiguous().numpy()))

        return self._kept(("synthesis", group, columns), make)

    def forget(self) -> None:
        """Frees them. They are made again when they are needed."""
        with self._making:
            self._made.clear()

    def _kept(self, key: object, make: Callable[[], Made]) -> Made:
        found: Made | None = self._made.get(key)
        if found is None:
            with self._making:
                found = self._made[key] = self._made.get(key) or make()
        return found

    def _fuse(self, group: int, device: torch.device, columns: Columns | None) -> Matrix:
        means, weights, at, whole = [], [], 0, self._tensors[f"groups.{group}.basis"]
        for number, index in enumerate(self._groups[group]):
            mean, axes, scales = (
                self._tensors[f"layers.{index}.{name}"].to(device, torch.float32) for name in ("mean", "axes", "scales")
            )
            basis = whole[:, at : at + len(mean)].to(device, torch.float32)
            ours = slice(None) if columns is None else slice(columns[number].start - at, columns[number].stop - at)
            with torch.autocast(device.type, enabled=False):
                weights.append((basis * scales if columns is None else basis / scales) @ axes[:, ours])
            means.append(mean[ours])
            at += len(mean)
        fused = Matrix(torch.cat(means), torch.cat(weights, 1))
        finish_stream(device)
        return fused

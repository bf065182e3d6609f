"""A profile's weighting and bases, fused into one matrix for each group and direction when first needed."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import sqrt
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs.transform.basis import Basis
from kvcompress.kernels import _native
from kvcompress.kernels.cpu import active_kernel, multiplies_natively

Made = TypeVar("Made")

# For each layer of a group, the columns of a row that are wanted.
Columns = tuple[range, ...]

# The analysis begins with this many rows that measure a token. The first gives its importance. The others are random
# sums of the dropped components, so their mean square is that of the dropped coefficients.
PROBES = 32

_CPU = torch.device("cpu")


class Analysis(NamedTuple):
    """`weights @ ((row - mean) * whitening)` has the probes, and then the kept coefficients.

    `weights` is `[PROBES + kept, width]`. After `whitening`, an error costs alike in every column.
    """

    mean: torch.Tensor
    whitening: torch.Tensor
    weights: torch.Tensor
    importance: float  # times the first probe, the logarithm of how much the token's errors matter


class Synthesis(NamedTuple):
    """Some columns of a row are `coefficients @ weights + mean`. `weights` is `[kept, columns]`."""

    mean: torch.Tensor
    weights: torch.Tensor


class HostAnalysis(NamedTuple):
    mean: NDArray[np.float32]
    whitening: NDArray[np.float32]
    weights: _native.DenseWeights | torch.Tensor
    importance: float


class NativeSynthesis(NamedTuple):
    mean: NDArray[np.float32]
    weights: _native.SparseWeights


def kept_at_least(count: int, width: int) -> int:
    """Matrices are made for whole eighths of a row's components, so that there are few of them."""
    unit = max(-(-width // 128) * 16, 32)
    return min(max(-(-count // unit), 1) * unit, width)


class Matrices:
    """Safe to share between threads."""

    def __init__(self, groups: Sequence[Sequence[int]], tensors: Mapping[str, torch.Tensor]) -> None:
        self._groups, self._tensors = groups, tensors
        self._made: dict[object, Any] = {}
        self._making = threading.RLock()

    def analysis(self, group: int, kept: int, device: torch.device = _CPU) -> Analysis:
        """In float32, and made anew."""
        basis = Basis.read(self._tensors, group)
        importance = self._tensors[f"groups.{group}.importance"].to(device)
        importance = importance[: int(importance.ne(0).cumsum(0).argmax()) + 1]  # most are zeros
        length = float(importance.norm().clamp_min(1e-30))
        means, whitenings, weights = [], [], []
        with torch.autocast(device.type, enabled=False):
            duals = basis.duals(rows := basis.rows(kept, device))
            leading = duals if len(importance) <= kept else basis.duals(basis.rows(len(importance), device))
            probes = importance[None] / length @ leading[: len(importance)], _dropped_probes(rows, duals)
            rows = torch.cat([*probes, duals])
            for columns, mean, axes, scales in self._layers(group, device):
                weighting = axes * scales.view(len(axes), -1, 1)
                whitening = weighting.norm(dim=1, keepdim=True).clamp_min(1e-30)
                weights.append(by_blocks(rows[:, columns.start : columns.stop], weighting / whitening))
                whitenings.append(whitening.flatten())
                means.append(mean)
        return Analysis(torch.cat(means), torch.cat(whitenings), torch.cat(weights, 1), length)

    def synthesis(self, group: int, kept: int, columns: Columns, device: torch.device = _CPU) -> Synthesis:
        """In float32, and made anew."""
        means, weights = [], []
        with torch.autocast(device.type, enabled=False):
            rows = Basis.read(self._tensors, group).rows(kept, device)
            for wanted, (whole, mean, axes, scales) in zip(columns, self._layers(group, device), strict=True):
                ours = slice(wanted.start - whole.start, wanted.stop - whole.start)
                weights.append(by_blocks(rows[:, whole.start : whole.stop] / scales, axes)[:, ours])
                means.append(mean[ours])
        return Synthesis(torch.cat(means), torch.cat(weights, 1))

    def host_analysis(self, group: int, kept: int) -> HostAnalysis:
        natively = multiplies_natively()

        def make() -> HostAnalysis:
            mean, whitening, weights, importance = self.analysis(group, kept)
            packed = _native.DenseWeights(active_kernel(), weights.numpy()) if natively else weights
            return HostAnalysis(mean.numpy(), whitening.numpy(), packed, importance)

        return self.cached(("analysis", group, kept, natively), make)

    def native_synthesis(self, group: int, kept: int, columns: Columns) -> NativeSynthesis:
        def make() -> NativeSynthesis:
            mean, weights = self.synthesis(group, kept, columns)
            return NativeSynthesis(mean.numpy(), _native.SparseWeights(active_kernel(), weights.T.contiguous().numpy()))

        return self.cached(("native synthesis", group, kept, columns), make)

    def float_synthesis(self, group: int, kept: int, columns: Columns) -> Synthesis:
        return self.cached(("synthesis", group, kept, columns), lambda: self.synthesis(group, kept, columns))

    def cached(self, key: object, make: Callable[[], Made]) -> Made:
        """What `make` gave the first time. It is freed with the profile."""
        found: Made | None = self._made.get(key)
        if found is None:
            with self._making:
                found = self._made[key] = self._made.get(key) or make()
        return found

    def forget(self) -> None:
        """Frees them. They are made again when they are needed."""
        with self._making:
            self._made.clear()

    def _layers(
        self, group: int, device: torch.device
    ) -> Iterator[tuple[range, torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each one's columns of a row, and its mean, `[blocks, n, n]` axes and scales."""
        at = 0
        for index in self._groups[group]:
            mean, axes, scales = (
                self._tensors[f"layers.{index}.{name}"].to(device).float() for name in ("mean", "axes", "scales")
            )
            yield range(at, at + len(mean)), mean, axes.view(-1, axes.shape[1], axes.shape[1]), scales
            at += len(mean)


def by_blocks(rows: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """`[count, width]` times the matrix that has these `[blocks, n, n]` on its diagonal."""
    return torch.einsum("rbi,bij->rbj", rows.unflatten(1, (len(blocks), -1)), blocks).flatten(1)


def _dropped_probes(rows: torch.Tensor, duals: torch.Tensor) -> torch.Tensor:
    """`[PROBES - 1, width]`: random signs, less their part along the `[kept, width]` components."""
    kept, width = rows.shape
    if kept == width:
        return rows.new_zeros(PROBES - 1, width)
    noise = np.frombuffer(hashlib.shake_256(b"probes").digest((PROBES - 1) * width), np.int8).reshape(-1, width)
    signs = torch.from_numpy(np.where(noise < 0, -1, 1)).to(rows)
    return (signs - signs @ rows.T @ duals) / sqrt(width - kept)

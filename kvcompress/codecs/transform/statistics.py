"""Calibration's running sums, and the transform that they give."""

from collections.abc import Iterator

import torch

from kvcompress.codecs.transform.rows import SINK_TOKENS, Ropes, rows_of
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import InputError
from kvcompress.core.layout import Layout, span
from kvcompress.core.tensors import is_finite

# The least weight of any direction, as a share of its layer's mean, so that no error is free.
_FISHER_FLOOR = 0.03
# Spreads under this share of the largest are rounding noise, or directions that the samples missed.
_SPREAD_FLOOR = 1e-5
# Wider groups cost more to fit and to decode than they save.
_MAX_GROUP_WIDTH = 8192


def choose_groups(shape: Layout, budget_bytes: int) -> list[tuple[int, ...]]:
    """The largest groups of nearby layers whose profile fits the budget, or single layers if none does."""
    widths = {index: layer.row_width for index, layer in shape.layers.items() if layer.tensors}
    for size in range(len(widths), 1, -1):
        groups = groups_of_size(shape, size)
        group_widths = [sum(widths[index] for index in group) for group in groups]
        profile_bytes = 2 * sum(width**2 for width in (*widths.values(), *group_widths))
        if profile_bytes <= budget_bytes and max(group_widths) <= _MAX_GROUP_WIDTH:
            return groups
    return groups_of_size(shape, 1)


def groups_of_size(shape: Layout, size: int) -> list[tuple[int, ...]]:
    """Groups of at most `size` layers, as even as can be. Only layers that keep the same tokens share one."""
    by_window: dict[int | None, list[int]] = {}
    for index, layer in shape.layers.items():
        if layer.tensors:
            by_window.setdefault(layer.window, []).append(index)
    parts = (torch.tensor(indices).tensor_split(-(-len(indices) // size)) for indices in by_window.values())
    return sorted(tuple(group.tolist()) for groups in parts for group in groups)


class _Moments:
    """The mean and covariance of rows. Sums are taken around the first rows' mean, which keeps float32 accurate."""

    def __init__(self, first_rows: torch.Tensor) -> None:
        self.count, self._centre = 0, first_rows.mean(0)
        self._sum = torch.zeros_like(self._centre)
        self._products = first_rows.new_zeros(len(self._centre), len(self._centre))

    def add(self, rows: torch.Tensor) -> None:
        rows = rows - self._centre
        self.count += len(rows)
        self._sum += rows.sum(0)
        self._products.addmm_(rows.T, rows)

    def result(self) -> tuple[torch.Tensor, torch.Tensor]:
        offset = self._sum / self.count
        return self._centre + offset, self._products / self.count - torch.outer(offset, offset)


class Statistics:
    """Takes caches and their gradients one at a time; its size does not depend on how many.

    `shape` lists the model's layers that have per-token tensors, and `groups` those that are coded together.
    """

    def __init__(self, shape: Layout, groups: list[tuple[int, ...]], ropes: Ropes) -> None:
        self._widths = {index: layer.row_width for index, layer in shape.layers.items()}
        self.shape, self.groups, self.ropes = shape, groups, ropes
        self._moments: dict[int, _Moments] = {}
        self._fisher: dict[int, torch.Tensor] = {}
        self._gradient_tokens = 0

    @property
    def weighted(self) -> bool:
        """With no gradients, errors count alike in every direction."""
        return bool(self._fisher)

    @torch.no_grad()
    def add_cache(self, cache: KVCache) -> None:
        for number, rows in self._rows(cache):
            if number not in self._moments:
                self._moments[number] = _Moments(rows)
            self._moments[number].add(rows)

    @torch.no_grad()
    def add_gradient(self, gradient: KVCache) -> None:
        """`gradient` is that of the log-probability of labels sampled from the model, with respect to a cache."""
        self._gradient_tokens += gradient.tokens
        for number, rows in self._rows(gradient):
            group = self.groups[number]
            for index, part in zip(group, rows.split([self._widths[index] for index in group], 1), strict=True):
                if index not in self._fisher:
                    self._fisher[index] = part.new_zeros(part.shape[1], part.shape[1])
                self._fisher[index].addmm_(part.T, part)

    def _rows(self, cache: KVCache) -> Iterator[tuple[int, torch.Tensor]]:
        for number, group in enumerate(self.groups):
            start = max(SINK_TOKENS, cache.layout.positions(group[0]).start)
            rows = rows_of(cache.select(layers=group, start=start), self.ropes)
            if not is_finite(rows):
                raise InputError(f"the model gave NaN or infinity in layers {span(group)}; try --dtype float32")
            yield number, rows

    @torch.no_grad()
    def fit(self, number: int) -> dict[str, torch.Tensor]:
        """One group's tensors for the profile."""
        mean, covariance = self._moments[number].result()
        tensors: dict[str, torch.Tensor] = {}
        at = 0
        for index in self.groups[number]:
            ones = mean.new_ones(self._widths[index])
            axes, scales = self._weighting(index) if self.weighted else (ones.diag().half(), ones)
            part = slice(at, at + len(scales))
            weighting = axes.float() * scales[:, None]
            covariance[part] = weighting @ covariance[part]
            covariance[:, part] = covariance[:, part] @ weighting.T
            named = {"mean": mean[part].clone(), "axes": axes, "scales": scales}
            tensors |= {f"layers.{index}.{name}": tensor for name, tensor in named.items()}
            at = part.stop

        variances, basis = torch.linalg.eigh(covariance.double())
        deviations = variances.flip(0).clamp_min(0).sqrt()
        deviations = deviations.clamp_min(max(_SPREAD_FLOOR * float(deviations[0]), 1e-20))
        tensors[f"groups.{number}.basis"] = basis.flip(1).T.half()
        tensors[f"groups.{number}.spreads"] = (INDICES_PER_OCTAVE * deviations.log2()).round().short()
        return {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}

    def _weighting(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The Fisher matrix's `[axes, width]` eigenvectors, and the square roots of its `[axes]` eigenvalues."""
        energies, axes = torch.linalg.eigh(self._fisher[index].double() / self._gradient_tokens)
        # A layer that no probe happened to read still gets some weight.
        typical = sum(float(fisher.diagonal().mean()) for fisher in self._fisher.values()) / len(self._fisher)
        floor = _FISHER_FLOOR * max(float(energies.mean()), 1e-4 * typical / self._gradient_tokens, 1e-30)
        return axes.T.half(), (energies.clamp_min(0) + floor).sqrt().float()

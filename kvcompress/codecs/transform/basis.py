"""A group's principal components as a profile stores them: only the leading ones, in 8 bits."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch.nn.functional import normalize, pad

# So many neighbouring numbers of a component share a scale.
RUN = 64


class Basis(NamedTuple):
    """Orthogonal rows, but for their rounding. A shorter row has larger coefficients, and so in effect a finer step."""

    values: torch.Tensor  # [stored, width]
    scales: torch.Tensor | None  # [stored, runs]; None in a profile of version 1, whose values are float16

    @classmethod
    def of(cls, rows: torch.Tensor) -> Self:
        runs = pad(rows.float(), (0, -rows.shape[1] % RUN)).unflatten(1, (-1, RUN))
        # Float16 has too few digits for less.
        scales = (runs.abs().amax(2) / 127).clamp_min(2**-17).half()
        values = (runs / scales[..., None]).round_().clamp_(-127, 127).to(torch.int8)
        return cls(values.flatten(1)[:, : rows.shape[1]].contiguous(), scales)

    @classmethod
    def read(cls, tensors: Mapping[str, torch.Tensor], group: int) -> Self:
        values = tensors[f"groups.{group}.basis"]
        return cls(values, None if values.is_floating_point() else tensors[f"groups.{group}.basis_scales"])

    def tensors(self, group: int) -> dict[str, torch.Tensor]:
        named = {"basis": self.values, "basis_scales": self.scales}
        return {f"groups.{group}.{name}": tensor.cpu() for name, tensor in named.items() if tensor is not None}

    def rows(self, count: int, device: torch.device) -> torch.Tensor:
        """Float32 `[count, width]`. Those beyond the stored ones span the rest of the space."""
        rows = self.values[:count].to(device).float()
        if self.scales is not None:
            rows *= self.scales[:count].to(device).repeat_interleave(RUN, 1)[:, : rows.shape[1]]
        return rows if count == len(rows) else torch.cat([rows, _completion(normalize(rows), count - len(rows))])

    def duals(self, count: int, device: torch.device) -> torch.Tensor:
        """`[count, width]`: a row's products with these are its coefficients."""
        rows = self.rows(count, device)
        if self.scales is not None and count == rows.shape[1]:
            return torch.linalg.inv(rows).T  # a fine step would show that 8-bit rows are not quite orthogonal
        return rows.div_(rows.norm(dim=1, keepdim=True).square_().clamp_min_(1e-30))

    def leading(self, count: int, device: torch.device) -> tuple["Basis", torch.Tensor]:
        """The first rows, and the `[count]` signs that they were given so that their completion is well conditioned."""
        # A Householder QR chooses just such signs, but for a row that needs no reflection.
        factors, reflections = torch.geqrf(self.rows(count, device).T)
        signs = torch.where(reflections == 0, factors.diagonal(), -factors.diagonal()).sign().cpu()
        scales = None if self.scales is None else self.scales[:count].clone()
        return Basis(self.values[:count] * signs[:, None].to(self.values.dtype), scales), signs


def _completion(rows: torch.Tensor, count: int) -> torch.Tensor:
    """More orthonormal rows. A formula with no choices in it, so that every machine finds the same ones."""
    stored, reflector = len(rows), rows.clone()
    reflector.diagonal().add_(1)
    others = -torch.linalg.solve(reflector[:, :stored], rows[:, stored : stored + count]).T @ reflector
    others.diagonal(stored).add_(1)
    return others

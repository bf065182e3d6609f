"""A group's principal components as a profile stores them: the first in 16 bits, more in 8, and the last not at all."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch.nn.functional import normalize, pad

# So many neighbouring numbers of an 8-bit component share a scale.
RUN = 64


def precise_count(width: int) -> int:
    """These few hold nearly all of a row's energy. In 8 bits, their rounding would cost more than a preset's step."""
    return min(max(width // 16, 32), width)


class Basis(NamedTuple):
    """Orthogonal rows, but for their rounding. A shorter row has larger coefficients, and so in effect a finer step."""

    precise: torch.Tensor  # float16 [first rows, width]
    rough: torch.Tensor  # int8 [next rows, width]
    scales: torch.Tensor  # float16 [next rows, runs]

    @classmethod
    def of(cls, rows: torch.Tensor) -> Self:
        width, count = rows.shape[1], precise_count(rows.shape[1])
        runs = pad(rows[count:], (0, -width % RUN)).unflatten(1, (-1, RUN))
        # Float16 has too few digits for less.
        scales = (runs.abs().amax(2) / 127).clamp_min(2**-17).half()
        rough = (runs / scales[..., None]).round_().clamp_(-127, 127).to(torch.int8)
        return cls(rows[:count].half().contiguous(), rough.flatten(1)[:, :width].contiguous(), scales)

    @classmethod
    def read(cls, tensors: Mapping[str, torch.Tensor], group: int) -> Self:
        precise = tensors[f"groups.{group}.basis"]
        rough = tensors.get(f"groups.{group}.rough_basis")
        if rough is None:
            return cls(precise, precise[:0].to(torch.int8), precise[:0])
        return cls(precise, rough, tensors[f"groups.{group}.rough_scales"])

    def tensors(self, group: int) -> dict[str, torch.Tensor]:
        named = {"basis": self.precise, "rough_basis": self.rough, "rough_scales": self.scales}
        return {f"groups.{group}.{name}": tensor.cpu() for name, tensor in named.items() if len(tensor)}

    def rows(self, count: int, device: torch.device) -> torch.Tensor:
        """Float32 `[count, width]`. Those beyond the stored ones span the rest of the space."""
        rows = self.precise[:count].to(device).float()
        if len(rough := self.rough[: count - len(rows)]):
            scales = self.scales[: len(rough)].to(device).repeat_interleave(RUN, 1)[:, : rows.shape[1]]
            rows = torch.cat([rows, rough.to(device).float().mul_(scales)])
        return rows if count == len(rows) else torch.cat([rows, _completion(normalize(rows), count - len(rows))])

    def duals(self, rows: torch.Tensor) -> torch.Tensor:
        """For some of its first `rows`: a token's products with these are its coefficients."""
        precise = len(self.precise)
        if precise < len(rows) == rows.shape[1]:
            return rows.inverse().T  # a fine step would show that the rows are not quite orthogonal
        duals: torch.Tensor = rows / rows.norm(dim=1, keepdim=True).square_().clamp_min_(1e-30)
        # Or else the large first coefficients would leak into the others, through those rows' rounding.
        duals[precise:] -= duals[precise:] @ rows[:precise].T @ duals[:precise]
        return duals

    def leading(self, count: int, device: torch.device) -> tuple["Basis", torch.Tensor]:
        """The first rows, and the `[count]` signs that they were given so that their completion is well conditioned."""
        # A Householder QR chooses just such signs, but for a row that needs no reflection.
        factors, reflections = torch.geqrf(self.rows(count, device).T)
        signs = torch.where(reflections == 0, factors.diagonal(), -factors.diagonal()).sign().cpu()
        first, later = signs[:, None].tensor_split([len(self.precise)])
        precise, rough = self.precise[:count] * first.half(), self.rough[: len(later)] * later.to(torch.int8)
        return Basis(precise, rough, self.scales[: len(later)].clone()), signs


def _completion(rows: torch.Tensor, count: int) -> torch.Tensor:
    """More orthonormal rows. A formula with no choices in it, so that every machine finds the same ones."""
    stored, reflector = len(rows), rows.clone()
    reflector.diagonal().add_(1)
    others: torch.Tensor = -torch.linalg.solve(reflector[:, :stored], rows[:, stored : stored + count]).T @ reflector
    others.diagonal(stored).add_(1)
    return others

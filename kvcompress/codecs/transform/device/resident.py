"""What stays on a device for a profile. Matrices are float16, and each is made when it is first needed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs.transform.analysis import OFFSET_PER_IMPORTANCE
from kvcompress.codecs.transform.matrices import PROBES
from kvcompress.codecs.transform.prediction import link_search
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.quantiser import size_weights
from kvcompress.codecs.transform.rows import columns_of
from kvcompress.codecs.transform.side import STEP_OFFSETS
from kvcompress.codecs.transform.tables import deviations_in_steps, size_of, sizes_of
from kvcompress.core.layout import Layout
from kvcompress.kernels.triton.frames import FRAME
from kvcompress.kernels.triton.launch import padded, upload_jobs
from kvcompress.kernels.triton.pages import Pages
from kvcompress.kernels.triton.rows import segments_of
from kvcompress.kernels.triton.stripes import Tables
from kvcompress.runtime.device import Workspace


class Constants(NamedTuple):
    tables: Tables
    step_offsets: torch.Tensor  # [8]
    step_sizes: torch.Tensor  # [8], in the frame's steps


@dataclass(frozen=True, eq=False)
class Product:
    """One group's matmul in one direction, for some of its layers and heads."""

    weights: torch.Tensor  # [kept, columns] to decode; [PROBES + padded kept, columns] to encode
    job: NDArray[np.void]  # one `FRAME`, with the fields that all the group's frames share
    is_aligned: bool  # all its segments
    addressed: tuple[torch.Tensor, ...]  # what the job points at


class Resident:
    """Its methods raise `NoRoom` for a matrix that would pass the workspace's bound."""

    def __init__(self, profile: Profile, workspace: Workspace, view: Layout, pages: Pages) -> None:
        self._profile, self._workspace, self._device = profile, workspace, workspace.device
        self._view, self._pages = view, pages

    def constants(self) -> Constants:
        def make() -> Constants:
            tensors = self._profile.tensors
            tables = Tables.of(tensors["tables.frequencies"], tensors["tables.raw_bits"], self._device)
            return Constants(tables, self._there(STEP_OFFSETS), self._there(sizes_of(STEP_OFFSETS)))

        return self._profile.matrices.cached(("constants", self._device), make)

    def synthesis(self, group: int, kept: int) -> Product:
        """Each column is scaled to length 1, so that rows stay within float16 as the coefficients do."""
        whole = self._profile.group_shapes[group]
        ours = whole.shared_with(self._view)

        def make() -> Product:
            mean, weights = self._profile.matrices.synthesis(group, kept, columns_of(ours, whole), self._device)
            scales = weights.norm(dim=0).clamp_min(1e-30)
            return self._product(group, ours, weights.div_(scales).half(), mean, scales)

        size = 2 * kept * sum(layer.row_width for layer in ours.layers.values())
        key = "synthesis", self._device, group, kept, ours.kind, self._pages.per_layer
        return self._profile.matrices.cached(key, lambda: self._workspace.hold(size, make))

    def analysis(self, group: int, kept: int, step: int) -> Product:
        def make() -> Product:
            mean, whitening, weights, importance = self._profile.matrices.analysis(group, kept, self._device)
            weights = torch.nn.functional.pad(weights.half(), (0, 0, 0, padded(kept) - kept))
            product = self._product(group, self._profile.group_shapes[group], weights, mean, whitening)
            product.job["importance"] = importance * OFFSET_PER_IMPORTANCE
            product.job["edges"] = self._profile.edge_slope(group) * OFFSET_PER_IMPORTANCE
            return product

        def at_step() -> Product:
            size = 2 * (PROBES + padded(kept)) * len(self._profile.spreads(group))
            shared = self._profile.matrices.cached(key, lambda: self._workspace.hold(size, make))
            deviations = deviations_in_steps(self._profile.spreads(group)[:kept], step)
            link_weights, worthwhile = link_search(deviations)
            link_weights = np.pad(link_weights, (0, -len(link_weights) % 16))
            vectors = tuple(map(self._there, (deviations, size_weights(deviations), link_weights)))
            job = shared.job.copy()
            job["deviations"], job["size_weights"], job["link_weights"] = (vector.data_ptr() for vector in vectors)
            job["live"], job["worthwhile"], job["step"], job["kept"] = len(link_weights), worthwhile, step, kept
            job["importance"] *= size_of(step)
            return Product(shared.weights, job, shared.is_aligned, shared.addressed + vectors)

        key = "analysis", self._device, group, kept, self._pages.per_layer
        return self._profile.matrices.cached((*key, step), at_step)

    def _product(
        self, group: int, ours: Layout, weights: torch.Tensor, mean: torch.Tensor, scales: torch.Tensor
    ) -> Product:
        found, at = [], 0
        for index, layer in ours.layers.items():
            head_columns, column = layer.row_width // layer.heads, at
            for place, tensor in enumerate(layer.tensors):
                rope = self._profile.ropes.get(index, {}).get(tensor.name)
                found.append(segments_of(self._pages.row(index, place), column, head_columns, tensor.width, rope))
                column += tensor.width
            at += layer.row_width
        segments = np.concatenate(found)
        spreads = torch.tensor(self._profile.spreads(group), device=self._device)
        addressed = upload_jobs(segments, self._device), mean, scales, spreads
        job = np.zeros(1, FRAME)
        job["segments"], job["mean"], job["scales"], job["spreads"] = (tensor.data_ptr() for tensor in addressed)
        job["segment_count"] = len(segments)
        return Product(weights, job, bool(segments["aligned"].all()), addressed)

    def _there(self, values: NDArray[np.generic]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)

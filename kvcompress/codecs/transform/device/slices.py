"""One slice of a batch through the kernels. Its frames are sorted, so that each group's share one matmul."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.transform.device.resident import Constants, Product
from kvcompress.codecs.transform.edges import EARLY, EARLY_OFFSET, RECENT
from kvcompress.codecs.transform.matrices import PROBES
from kvcompress.codecs.transform.plan import Plan
from kvcompress.codecs.transform.quantiser import LARGEST_PEAK, MEAN_MAGNITUDE, PEAK_COMPONENTS
from kvcompress.codecs.transform.rows import sink_count
from kvcompress.codecs.transform.side import (
    FRAME_TOKENS,
    MOST_STRIPES,
    STRIPE_TOKENS,
    TOKEN,
    Side,
    band_starts,
    frame_shape,
)
from kvcompress.core.layout import Layout
from kvcompress.core.streams import downloaded, uploaded
from kvcompress.kernels.triton.download import Download
from kvcompress.kernels.triton.launch import addresses_of, padded, upload_jobs
from kvcompress.kernels.triton.links import find_links
from kvcompress.kernels.triton.pages import Pages
from kvcompress.kernels.triton.prediction import mixing_matrices, round_predicted
from kvcompress.kernels.triton.rows import move_rows
from kvcompress.kernels.triton.sinks import SINK, move_sinks
from kvcompress.kernels.triton.stripes import decode_stripes, encode_stripes
from kvcompress.kernels.triton.tokens import choose_steps, sort_into_stripes
from kvcompress.kernels.upload import upload
from kvcompress.runtime.stages import stage

# Pinned memory for the streams: this many times what the profile expects, and a bit for each coefficient.
_DOWNLOAD_MARGIN = 3

_STEP_RULES = {
    "RECENT": RECENT,
    "EARLY": EARLY,
    "EARLY_OFFSET": EARLY_OFFSET,
    "PEAK_COMPONENTS": PEAK_COMPONENTS,
    "LARGEST_PEAK": LARGEST_PEAK,
}


def decoding_scratch(kept: int, columns: int, payload_bytes: int) -> int:
    """For each frame: its tables, the integers, the mixing matrices, the coefficients and the rows."""
    return payload_bytes + 32 * kept + FRAME_TOKENS * (4 * padded(kept) + 6 * FRAME_TOKENS + 2 * padded(columns) + 16)


def encoding_scratch(kept: int, columns: int) -> int:
    """For each frame: the rows, the coefficients, the tokens' products, what a decoder will have, the integers, and the
    streams. Torch may keep each in a block of its own.
    """
    return FRAME_TOKENS * (2 * padded(columns) + 11 * padded(kept) + 8 * FRAME_TOKENS + 256) + 3 * columns


class Slice:
    def __init__(
        self, layouts: Sequence[Layout], products: Sequence[Product], view: Layout, pages: Pages, constants: Constants
    ) -> None:
        self._layouts, self._view, self._pages, self._constants = layouts, view, pages, constants
        self._device = pages.table.device
        self._runs: list[tuple[Product, slice]] = []
        for product, run in groupby(products):
            first = self._runs[-1][1].stop if self._runs else 0
            self._runs.append((product, slice(first, first + len(list(run)))))
        self._jobs = np.concatenate([product.job.repeat(run.stop - run.start) for product, run in self._runs])
        sinks = np.array([sink_count(layout) for layout in layouts])
        self._jobs["start"] = sinks + [layout.start for layout in layouts]
        self._jobs["tokens"] = np.array([layout.tokens for layout in layouts]) - sinks
        self._with_sink: list[int] = np.flatnonzero(sinks).tolist()
        self._height, self._columns = (
            padded(max(product.weights.shape[axis] for product, _ in self._runs)) for axis in range(2)
        )
        self._faults = torch.zeros(len(layouts), dtype=torch.int32, device=self._device)

    def decode(
        self, payloads: Sequence[memoryview], sides: NDArray[np.void], tokens: NDArray[np.void]
    ) -> NDArray[np.int32]:
        """Takes what `read_sides` gave. The result has each frame's fault once the device has finished."""
        device, jobs = self._device, self._jobs
        with stage("upload", device):
            memory, addresses = upload(payloads, device)
            for name in ("kept", "step", "per_stream"):
                jobs[name] = sides[name]
            for name in ("stripe_shifts", "band_shifts"):
                jobs[name] = sides[name] + addresses
            jobs["streams"] = sides["streams"] + addresses[:, None]
            frames, records = upload_jobs(jobs, device), uploaded(tokens.view(np.int64), device)
        with stage("entropy decode", device):
            symbols = decode_stripes(frames, self._constants.tables, self._faults, self._height)
        with stage("undo prediction", device):
            coefficients = torch.bmm(mixing_matrices(frames, records, self._constants.step_sizes), symbols.mT)
        with stage("matmul", device):
            rows = coefficients.new_empty((len(jobs), FRAME_TOKENS, self._columns))
            for product, run in self._runs:
                _multiply(coefficients[run], product.weights, rows[run])
        with stage("rotate and write", device):
            self._move(frames, rows, (sides["sink"] + addresses)[self._with_sink].tolist(), to_view=True)
        del memory
        return downloaded(self._faults)

    def encode(self, plans: Sequence[Plan], end: int) -> "Encoded":
        device, jobs, faults, constants = self._device, self._jobs, self._faults, self._constants
        shifts = faults.new_zeros((len(jobs), MOST_STRIPES + len(band_starts(self._height))), dtype=torch.int8)
        sink_bytes = max((frame_shape(self._layouts[place])[2] for place in self._with_sink), default=0)
        sinks = faults.new_zeros((len(self._with_sink), padded(sink_bytes)), dtype=torch.uint8)
        jobs["per_stream"], jobs["end"] = [plan.per_stream for plan in plans], end
        jobs["stripe_shifts"] = addresses_of(shifts)
        jobs["band_shifts"] = jobs["stripe_shifts"] + MOST_STRIPES
        frames = upload_jobs(jobs, device)
        with stage("read and unrotate", device):
            rows = faults.new_zeros((len(jobs), FRAME_TOKENS, self._columns), dtype=torch.float16)
            self._move(frames, rows, addresses_of(sinks).tolist(), to_view=False)
        with stage("matmul", device):
            products = rows.new_empty((len(jobs), FRAME_TOKENS, self._height))
            for product, run in self._runs:
                _multiply(rows[run], product.weights.T, products[run])
            del rows
        probes, coefficients = products[..., :PROBES], products[..., PROBES:]
        with stage("steps and links", device):
            records, dropped = choose_steps(frames, probes, constants.step_offsets, **_STEP_RULES)
            find_links(frames, coefficients, records)
        with stage("round", device):
            symbols, *sizes = round_predicted(frames, records, constants.step_sizes, coefficients, faults)
            order = sort_into_stripes(frames, sizes[0], sizes[1], records, MEAN_MAGNITUDE)
        with stage("entropy encode", device):
            streams, extents = encode_stripes(frames, constants.tables, symbols, order, faults)
        with stage("download", device):
            expected = [_DOWNLOAD_MARGIN * plan.token_bytes + plan.kept / 8 for plan in plans]
            download = Download(extents, int(np.dot(expected, jobs["tokens"] + STRIPE_TOKENS)) + 1024 * len(jobs))
            found = Encoded(
                download, self._with_sink, *(downloaded(tensor) for tensor in (faults, dropped, records, shifts, sinks))
            )
        del streams
        return found

    def _move(self, frames: torch.Tensor, rows: torch.Tensor, sinks: list[int], to_view: bool) -> None:
        """`sinks` has the address of each one's bytes."""
        segments, is_aligned = int(self._jobs["segment_count"].max()), all(run[0].is_aligned for run in self._runs)
        move_rows(self._pages, frames, rows, self._faults, segments, is_aligned, to_view)
        if sinks:
            jobs = [job for found in zip(self._with_sink, sinks, strict=True) for job in self._sink_jobs(*found)]
            move_sinks(self._pages, upload_jobs(np.array(jobs, SINK), self._device), self._faults, to_view)

    def _sink_jobs(self, place: int, address: int) -> Iterator[tuple[int, ...]]:
        layers = self._layouts[place].layers
        steps, integers = address, address + 2 * sum(layer.heads * len(layer.tensors) for layer in layers.values())
        for index, layer in layers.items():
            vectors, columns = len(layer.tensors), layer.row_width // layer.heads
            if index in self._view.layers:
                head = self._view.layers[index].first_head
                column = head * columns
                for number, tensor in enumerate(layer.tensors):
                    step = steps + 2 * (head * vectors + number)
                    yield place, self._pages.row(index, number), step, vectors, integers + column, columns
                    column += tensor.width
            steps += 2 * layer.heads * vectors
            integers += layer.row_width


class Encoded(NamedTuple):
    """A slice's results on the host. They have their values once the device has finished."""

    download: Download
    with_sink: list[int]
    faults: NDArray[np.int32]
    dropped: NDArray[np.float32]  # [frames]: the largest of the tokens' mean squares
    records: NDArray[np.int64]
    shifts: NDArray[np.int8]
    sinks: NDArray[np.uint8]

    def payload(self, place: int, chunk: Layout, plan: Plan) -> list[Buffer] | None:
        tokens = chunk.tokens - sink_count(chunk)
        stripes = -(-tokens // STRIPE_TOKENS)
        streams = self.download.pieces(place * MOST_STRIPES, -(-stripes // plan.per_stream))
        if self.faults[place] or streams is None:
            return None
        sink = self.sinks[self.with_sink.index(place), : frame_shape(chunk)[2]].data if sink_count(chunk) else b""
        shifts = self.shifts[place]
        bands = shifts[MOST_STRIPES:][: len(band_starts(plan.kept))]
        records = self.records[place, :tokens].view(TOKEN)
        return Side(plan.step, plan.kept, plan.per_stream, sink, shifts[:stripes], bands, records).payload(streams)


def _multiply(rows: torch.Tensor, weights: torch.Tensor, results: torch.Tensor) -> None:
    """Both are `[frames, 256, at least as wide as the weights need]`."""
    inputs, outputs = weights.shape
    torch.mm(rows.flatten(0, 1)[:, :inputs], weights, out=results.flatten(0, 1)[:, :outputs])

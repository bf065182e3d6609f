"""What an encoder chooses for each token besides its links: its step, and its stripe."""

import torch
import triton
import triton.language as tl

from kvcompress.kernels.triton.frames import (
    BAND_SHIFTS,
    DEVIATIONS,
    EDGES,
    END,
    FRAME_LENGTH,
    IMPORTANCE,
    KEPT,
    START,
    STRIPE_SHIFTS,
    TOKENS,
)
from kvcompress.kernels.triton.launch import kernel, launch, number, pointer, real


@kernel
def _choose_steps(
    frames: tl.tensor,
    probes: tl.tensor,
    offsets: tl.tensor,
    records: tl.tensor,
    dropped: tl.tensor,
    stride: tl.tensor,
    PROBES: tl.constexpr,
    RECENT: tl.constexpr,
    EARLY: tl.constexpr,
    EARLY_OFFSET: tl.constexpr,
    PEAK_COMPONENTS: tl.constexpr,
    LARGEST_PEAK: tl.constexpr,
) -> None:
    index, token, probe = tl.program_id(0).to(tl.int64), tl.arange(0, 256), tl.arange(0, PROBES)[None, :]
    frame = frames + index * FRAME_LENGTH
    values = tl.load(probes + (index * 256 + token[:, None]) * stride + probe).to(tl.float32)
    wanted = tl.sum(tl.where(probe == 0, values, 0.0), 1) * real(frame, IMPORTANCE)
    position = number(frame, START) + token
    recency = 1 + RECENT / tl.maximum(number(frame, END) - position, 1).to(tl.float32)
    wanted += tl.log(recency * (1 + EARLY / (position + EARLY_OFFSET).to(tl.float32))) * real(frame, EDGES)
    first = PROBES + tl.arange(0, PEAK_COMPONENTS)[None, :]
    peaks = tl.max(tl.abs(tl.load(probes + (index * 256 + token[:, None]) * stride + first).to(tl.float32)), 1)
    classes = tl.zeros([256], tl.int64)
    for below in tl.static_range(7):
        offset = tl.load(offsets + below)
        is_too_fine = peaks * tl.where(offset < 0, 1.0, 0.0) > LARGEST_PEAK * tl.exp2(offset / 16)
        classes += ((2 * wanted > offset + tl.load(offsets + below + 1)) | is_too_fine).to(tl.int64)
    tl.store(records + index * 256 + token, classes)
    squares = tl.sum(tl.where(probe == 0, 0.0, values * values), 1) / (PROBES - 1)
    tl.store(dropped + index, tl.max(tl.where(squares < 1e30, squares, 1e30), 0))


def choose_steps(
    frames: torch.Tensor, probes: torch.Tensor, offsets: torch.Tensor, **constants: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """From `[frames, 256, probes]`, which the coefficients follow in memory, and the `[8]` step classes:
    `[frames, 256]` token records with their classes, and `[frames]`, the largest of the tokens' mean squares of dropped
    coefficients. `constants` are the kernel's.
    """
    records = frames.new_empty((len(frames), 256))
    dropped = frames.new_empty(len(frames), dtype=torch.float32)
    arguments = frames, probes, offsets, records, dropped, probes.stride(1)
    launch(_choose_steps, (len(frames),), *arguments, PROBES=probes.shape[2], **constants, num_warps=8)
    return records, dropped


@triton.jit
def _as_shift(ratio: tl.tensor) -> tl.tensor:
    return tl.floor(tl.minimum(tl.maximum(16 * tl.log2(tl.maximum(ratio, 1e-30)), -127.0), 127.0) + 0.5)


@kernel
def _sort_into_stripes(
    frames: tl.tensor,
    token_sizes: tl.tensor,
    component_sizes: tl.tensor,
    records: tl.tensor,
    order: tl.tensor,
    mean_magnitude: tl.tensor,
    width: tl.tensor,
) -> None:
    index, token = tl.program_id(0).to(tl.int64), tl.arange(0, 256)
    frame = frames + index * FRAME_LENGTH
    tokens, kept = number(frame, TOKENS), number(frame, KEPT)
    sizes = tl.load(token_sizes + index * 256 + token)
    rank = tl.zeros([256], tl.int32)
    for first in range(0, tokens, 32):
        other = (first + tl.arange(0, 32))[None, :]
        theirs = tl.load(token_sizes + index * 256 + other)
        is_before = (theirs < sizes[:, None]) | ((theirs == sizes[:, None]) & (other < token[:, None]))
        rank += tl.sum((is_before & (other < tokens)).to(tl.int32), 1)

    mean = tl.maximum(tl.sum(sizes, 0) / tl.maximum(tokens, 1), 1e-30)
    place, expected = tl.zeros([256], tl.int32), tl.zeros([], tl.float32)
    for stripe in range((tokens + 31) // 32):
        is_member = (rank // 32 == stripe) & (token < tokens)
        place = tl.where(is_member, 32 * stripe + tl.cumsum(is_member.to(tl.int32), 0) - 1, place) & 255
        count = tl.minimum(tokens - 32 * stripe, 32)
        shift = _as_shift(tl.sum(tl.where(is_member, sizes, 0.0), 0) / count / mean)
        tl.store(pointer(frame, STRIPE_SHIFTS, tl.int8) + stripe, shift.to(tl.int8))
        expected += tl.exp2(shift / 16) * count
    tl.store(records + (index * 256 + token) * 8 + 1, place.to(tl.uint8))
    tl.store(order + index * 256 + place, token.to(tl.uint8), token < tokens)

    band, start = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    while start < kept:
        stop = tl.minimum(start + tl.minimum(tl.maximum(start, 8), 128), kept)
        component = start + tl.arange(0, 128)
        found = tl.load(component_sizes + index * width + component, component < stop, 0.0)
        found /= tl.load(pointer(frame, DEVIATIONS, tl.float32) + component, component < stop, 1.0)
        shift = _as_shift(tl.sum(found, 0) / (stop - start) / tl.maximum(expected, 1e-30) / mean_magnitude)
        tl.store(pointer(frame, BAND_SHIFTS, tl.int8) + band, shift.to(tl.int8))
        band += 1
        start = stop


def sort_into_stripes(
    frames: torch.Tensor,
    token_sizes: torch.Tensor,
    component_sizes: torch.Tensor,
    records: torch.Tensor,
    mean_magnitude: float,
) -> torch.Tensor:
    """Sets the records' places, and the frames' shifts. Gives each place's token, `[frames, 256]`."""
    order = frames.new_zeros((len(frames), 256), dtype=torch.uint8)
    arguments = frames, token_sizes, component_sizes, records.view(torch.uint8), order, mean_magnitude
    launch(_sort_into_stripes, (len(frames),), *arguments, component_sizes.shape[1], num_warps=8)
    return order

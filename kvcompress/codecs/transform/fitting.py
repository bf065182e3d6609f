"""From calibration's statistics to a finished profile: the transform, then its tables, then its curve."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from kvcompress.codecs.compression import compress, decompress
from kvcompress.codecs.frame_header import PackedLayout
from kvcompress.codecs.frames import plan_frames
from kvcompress.codecs.transform.codec import TransformCodec, TransformSettings
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_info import VERSION, Calibration, CurvePoint, ProfileInfo
from kvcompress.codecs.transform.quantiser import analyse, runs_of
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, RAW_BITS, count_symbols, fit_frequencies, size_of
from kvcompress.core.cache import KVCache
from kvcompress.core.progress import track

# The curve's steps, in octaves from the one that spends about a bit per value.
_CURVE_OCTAVES = (-1, 0, 1, 2, 3, 4)


class HeldBack(NamedTuple):
    """A cache that the statistics did not see, and the mean KL that a stand-in for it causes."""

    cache: KVCache
    divergence: Callable[[KVCache], float]


def fit_profile(statistics: Statistics, calibration: Calibration, held_back: Sequence[HeldBack]) -> Profile:
    shape, groups = statistics.shape, statistics.groups
    ropes = list(dict.fromkeys(rope for named in statistics.ropes.values() for rope in named.values()))
    rotated = {i: {name: ropes.index(rope) for name, rope in named.items()} for i, named in statistics.ropes.items()}
    packed = PackedLayout.of(shape)
    info = ProfileInfo(VERSION, shape.model, packed, [list(group) for group in groups], ropes, rotated, calibration)

    tensors = {"tables.raw_bits": torch.tensor(RAW_BITS), "tables.frequencies": torch.tensor(fit_frequencies()).int()}
    for number in track(range(len(groups)), "Fitting the transform", len(groups)):
        tensors |= statistics.fit(number)
    draft = Profile.create(info, tensors)
    steps = [_one_bit_step(draft) + octaves * INDICES_PER_OCTAVE for octaves in _CURVE_OCTAVES]

    counts = sum(counted for case in held_back for counted in _count_symbols(case.cache, draft, steps))
    tensors["tables.frequencies"] = torch.tensor(fit_frequencies(counts)).int()
    draft = Profile.create(info, tensors)
    curve = [_measure(draft, step, held_back) for step in track(steps, "Measuring quality", len(steps))]
    return Profile.create(replace(info, curve=curve), tensors)


def _one_bit_step(profile: Profile) -> int:
    spreads = torch.cat([profile.spreads(number) for number in range(len(profile.groups))]).double()

    def bits(step: int) -> float:
        return float((1 + 12 * (2 * (spreads - step) / INDICES_PER_OCTAVE).exp2()).log2().mean() / 2)

    return min(range(int(spreads.min()), int(spreads.max()) + 1), key=lambda step: abs(bits(step) - 1))


@torch.no_grad()
def _count_symbols(cache: KVCache, profile: Profile, steps: list[int]) -> Iterator[np.ndarray]:
    codec = TransformCodec(TransformSettings(step=size_of(steps[0])), profile)
    for part in plan_frames(cache.layout, codec):
        for group in profile.groups_in(part):
            analysed = analyse(cache.read(part), profile, group)
            # Half-way steps too, so that every table is met.
            for step in range(steps[0], steps[-1] + 1, INDICES_PER_OCTAVE // 2):
                if quantised := analysed.quantise(step):
                    yield count_symbols(quantised.values, runs_of(step, quantised.shifts, part, profile, group))


def _measure(profile: Profile, step: int, held_back: Sequence[HeldBack]) -> CurvePoint:
    codec = TransformCodec(TransformSettings(step=size_of(step)), profile)
    values, stored, kl = 0, 0, 0.0
    for cache, divergence in held_back:
        data = compress(cache, codec)
        values += sum(tensor.numel() for tensor in cache.parts())
        stored += len(data)
        kl += divergence(decompress(data, profile=profile)) / len(held_back)
    return CurvePoint(size_of(step), max(kl, 1e-12), 2 * values / stored)

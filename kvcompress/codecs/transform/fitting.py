"""From calibration's statistics to a finished profile: the transform, then its tables, then its curve."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from kvcompress.codecs.frame_header import Frame, PackedLayout
from kvcompress.codecs.frames import decode_frame, encode_frame, plan_frames
from kvcompress.codecs.records import Record
from kvcompress.codecs.transform.analysis import analyse
from kvcompress.codecs.transform.codec import TransformCodec, TransformSettings
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_info import VERSION, Calibration, CurvePoint, ProfileInfo
from kvcompress.codecs.transform.quantiser import quantise, runs_of
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, RAW_BITS, count_symbols, fit_frequencies, size_of
from kvcompress.core.cache import KVCache
from kvcompress.core.progress import track

Tensors = dict[str, torch.Tensor]

# The curve's steps, in octaves from the one that spends about a bit per value.
_CURVE_OCTAVES = (-0.5, 0.5, 1.5, 2.5, 3.5)
# So far below the curve, the codec's error is 1/256 of that at its first step.
_NOISE_OCTAVES = 4
# Tables are shared by all components, so a few caches fill them.
_CACHES_FOR_TABLES = 3


class HeldBack(NamedTuple):
    """A cache that the statistics did not see, and by kind of probe each token's KL from a stand-in for it."""

    cache: KVCache
    divergences: Callable[[KVCache], Mapping[str, torch.Tensor]] | None


def fit_profile(
    statistics: Statistics,
    calibration: Calibration,
    held_back: Sequence[HeldBack],
    from_owner: Callable[[int, Tensors], Tensors] = lambda _, tensors: tensors,
    device: torch.device | str = "cpu",
) -> Profile:
    """`from_owner` gives every rank a group's tensors, from the one whose statistics own it."""
    shape, groups = statistics.shape, statistics.groups
    ropes = list(dict.fromkeys(rope for named in statistics.ropes.values() for rope in named.values()))
    rotated = {i: {name: ropes.index(rope) for name, rope in named.items()} for i, named in statistics.ropes.items()}
    packed = PackedLayout.of(shape)
    info = ProfileInfo(VERSION, shape.model, packed, [list(group) for group in groups], ropes, rotated, calibration)

    owned = statistics.owned
    fitted = {number: statistics.fit(number) for number in track(owned, "Fitting the transform", len(owned))}
    tensors = {"tables.raw_bits": torch.tensor(RAW_BITS), "tables.frequencies": torch.tensor(fit_frequencies()).int()}
    for number in range(len(groups)):
        tensors |= from_owner(number, fitted.pop(number, {}))
    draft, caches = Profile.create(info, tensors), [case.cache for case in held_back]
    steps = [_one_bit_step(draft) + round(octaves * INDICES_PER_OCTAVE) for octaves in _CURVE_OCTAVES]

    counts = sum(_count_symbols(caches[:: -(-len(caches) // _CACHES_FOR_TABLES)], draft, steps, torch.device(device)))
    tensors["tables.frequencies"] = torch.tensor(fit_frequencies(counts)).int()
    draft = Profile.create(info, tensors)
    return Profile.create(replace(info, curve=list(_curve(draft, steps, held_back, torch.device(device)))), tensors)


def _one_bit_step(profile: Profile) -> int:
    spreads = np.concatenate([profile.spreads(number) for number in range(len(profile.groups))], dtype=np.float64)

    def bits(step: int) -> float:
        return float(np.log2(1 + 12 * np.exp2(2 * (spreads - step) / INDICES_PER_OCTAVE)).mean() / 2)

    return min(range(int(spreads.min()), int(spreads.max()) + 1), key=lambda step: abs(bits(step) - 1))


def _blocks(caches: Sequence[KVCache], codec: TransformCodec, device: torch.device) -> Iterator[tuple[int, KVCache]]:
    """Each frame's cache number and values, a group at a time, so that only one group's matrices are held."""
    plans = [plan_frames(cache.layout, codec) for cache in caches]
    for group in codec.profile.groups:
        for number, (cache, parts) in enumerate(zip(caches, plans, strict=True)):
            ours = (part for part in parts if part.tokens and group[0] in part.layers)
            yield from ((number, cache.read(part).to_device(device)) for part in ours)
        codec.profile.matrices.forget()


@torch.no_grad()
def _count_symbols(
    caches: Sequence[KVCache], profile: Profile, steps: list[int], device: torch.device
) -> Iterator[np.ndarray]:
    for _, block in _blocks(caches, TransformCodec(TransformSettings(step=size_of(steps[0])), profile), device):
        (group,) = profile.groups_in(block.layout)
        analysed = analyse(block, profile, group)
        for step in steps:
            if quantised := quantise(analysed, step):
                yield count_symbols(quantised.values, runs_of(step, quantised.side, block.layout, profile, group))


def _curve(
    profile: Profile, steps: list[int], held_back: Sequence[HeldBack], device: torch.device
) -> Iterator[CurvePoint]:
    """A model that computes in 16 bits rounds differently after any change to its cache. That KL is not the codec's."""
    noise: NDArray[np.float64] | float = 0.0
    if any(case.divergences and tensor.element_size() < 4 for case in held_back for tensor in case.cache.parts()):
        noise, _ = _measure(profile, steps[0] - _NOISE_OCTAVES * INDICES_PER_OCTAVE, held_back, device)
    for step in track(steps, "Measuring the curve", len(steps)):
        kls, ratio = _measure(profile, step, held_back, device)
        # Among so few texts, a mean would be that of one or two tokens of the hardest. Where nearly all is noise,
        # the difference is too uncertain to go by.
        kl = float(max(np.median(kls - noise), np.median(kls) / 4, 1e-12)) if len(kls) else None
        yield CurvePoint(size_of(step), kl, ratio)


def _measure(
    profile: Profile, step: int, held_back: Sequence[HeldBack], device: torch.device
) -> tuple[NDArray[np.float64], float]:
    """Each probe's mean KL, and the ratio."""
    codec, caches = TransformCodec(TransformSettings(step=size_of(step)), profile), [case.cache for case in held_back]
    restored = {number: case.cache.copy() for number, case in enumerate(held_back) if case.divergences}
    values = stored = 0
    for number, block in _blocks(caches, codec, device):
        data = b"".join(encode_frame(block, codec))
        values, stored = values + sum(tensor.numel() for tensor in block.parts()), stored + len(data)
        if number in restored:
            restored[number].write(decode_frame(Frame.open(Record(memoryview(data))), codec, device))

    means = [
        float(by_token.mean())
        for number, case in enumerate(held_back)
        if case.divergences
        for by_token in case.divergences(restored.pop(number)).values()
    ]
    return np.array(means), 2 * values / stored

"""From calibration's statistics to a finished profile: the transform, then its tables, then its curve."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from kvcompress.codecs.frame_header import Frame, PackedLayout, pack_frame
from kvcompress.codecs.frames import plan_frames, representation_of
from kvcompress.codecs.records import Record
from kvcompress.codecs.transform.analysis import analyse
from kvcompress.codecs.transform.basis import Basis
from kvcompress.codecs.transform.checkpoint import Checkpoint, Tensors
from kvcompress.codecs.transform.codec import PRESET_KL, TransformCodec, TransformSettings, preset_step
from kvcompress.codecs.transform.matrices import kept_at_least
from kvcompress.codecs.transform.plan import Plan
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_info import VERSION, Calibration, CurvePoint, ProfileInfo
from kvcompress.codecs.transform.quantiser import quantise
from kvcompress.codecs.transform.rows import vector_widths
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.codecs.transform.tables import (
    INDICES_PER_OCTAVE,
    RAW_BITS,
    count_symbols,
    fit_frequencies,
    index_of,
    size_of,
    sizes_of,
)
from kvcompress.core.cache import KVCache
from kvcompress.core.layout import Layout
from kvcompress.core.progress import track
from kvcompress.core.view import DenseView

# The curve's steps, in octaves from the one that spends about a bit per value.
_CURVE_OCTAVES = (-0.5, 0.5, 1.5, 2.5, 3.5)
# It goes on, for as many octaves as this, until it has passed every preset.
_MORE_OCTAVES = 2
# Of the components. The finest preset hardly uses later ones.
_MOST_STORED = 1 / 2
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
    checkpoint: Checkpoint | None = None,
) -> Profile:
    """`from_owner` gives every rank a group's tensors, from the one whose statistics own it."""
    shape, groups = statistics.shape, statistics.groups
    ropes = list(dict.fromkeys(rope for named in statistics.ropes.values() for rope in named.values()))
    rotated = {i: {name: ropes.index(rope) for name, rope in named.items()} for i, named in statistics.ropes.items()}
    packed = PackedLayout.of(shape)
    info = ProfileInfo(VERSION, shape.model, packed, [list(group) for group in groups], ropes, rotated, calibration)

    fitted, checkpoint = {}, checkpoint or Checkpoint()
    for number in track(statistics.owned, "Fitting the transform (stage 2 of 3)", len(statistics.owned)):
        fitted[number] = checkpoint.once(f"group-{number}", partial(statistics.fit, number), together=False)
        statistics.discard(number)
    tensors = {"tables.raw_bits": torch.tensor(RAW_BITS), "tables.frequencies": torch.tensor(fit_frequencies()).int()}
    for number in range(len(groups)):
        tensors |= from_owner(number, fitted.pop(number, {}))
    draft, caches = Profile.create(info, tensors), [case.cache for case in held_back]
    steps = [_one_bit_step(draft) + round(octaves * INDICES_PER_OCTAVE) for octaves in _CURVE_OCTAVES]

    few = caches[:: -(-len(caches) // _CACHES_FOR_TABLES)]
    tensors |= checkpoint.once("tables", partial(_fit_tables, few, draft, steps))
    draft = Profile.create(info, tensors)
    info = replace(info, curve=list(_curve(draft, steps, held_back, torch.device(device), checkpoint)))
    finest = preset_step(info, "fine") if info.has_presets else info.curve[0].step
    for number in range(len(groups)):
        spreads = draft.spreads(number)
        most = kept_at_least(int(_MOST_STORED * len(spreads)), len(spreads))
        _truncate(tensors, number, min(Plan.of(spreads, index_of(finest)).kept, most), torch.device(device))
    return Profile.create(info, tensors)


def _truncate(tensors: Tensors, group: int, count: int, device: torch.device) -> None:
    """Leaves only so many of the group's components."""
    spreads, whole = tensors[f"groups.{group}.spreads"].clone(), Basis.read(tensors, group)
    if count == len(spreads):
        return
    basis, signs = whole.leading(count, device)
    # Each row of the completion is a mixture of the components that it replaces.
    spreads[count:] = index_of(float(np.square(sizes_of(spreads[count:].numpy()), dtype=np.float64).mean()) ** 0.5)
    importance = tensors[f"groups.{group}.importance"][:count] * signs
    for name in whole.tensors(group):
        del tensors[name]
    tensors |= basis.tensors(group) | {f"groups.{group}.spreads": spreads, f"groups.{group}.importance": importance}


def _one_bit_step(profile: Profile) -> int:
    spreads = np.concatenate([profile.spreads(number) for number in range(len(profile.groups))], dtype=np.float64)

    def bits(step: int) -> float:
        return float(np.log2(1 + 12 * np.exp2(2 * (spreads - step) / INDICES_PER_OCTAVE)).mean() / 2)

    return min(range(int(spreads.min()), int(spreads.max()) + 1), key=lambda step: abs(bits(step) - 1))


def _by_group(caches: Sequence[KVCache], codec: TransformCodec) -> Iterator[tuple[int, int, list[Layout]]]:
    """A group's number, a cache's, and their frames: a group at a time, so that only its matrices are held."""
    plans = [plan_frames(cache.layout, codec) for cache in caches]
    for group, layers in enumerate(codec.profile.groups):
        for number, parts in enumerate(plans):
            yield group, number, [part for part in parts if part.tokens and layers[0] in part.layers]
        codec.profile.matrices.forget()


def _fit_tables(caches: Sequence[KVCache], profile: Profile, steps: list[int]) -> Tensors:
    return {"tables.frequencies": torch.tensor(fit_frequencies(sum(_count_symbols(caches, profile, steps)))).int()}


@torch.no_grad()
def _count_symbols(caches: Sequence[KVCache], profile: Profile, steps: list[int]) -> Iterator[np.ndarray]:
    codec = TransformCodec(TransformSettings(step=size_of(steps[0])), profile)
    for group, number, chunks in _by_group(caches, codec):
        spreads = profile.spreads(group)
        plans = [Plan.of(spreads, step) for step in steps]
        for chunk in chunks:
            cache, kept = caches[number], max(plan.kept for plan in plans)
            analysed = analyse(cache.read(chunk), profile, group, kept, cache.layout.end)
            for plan in plans:
                if quantised := quantise(analysed, plan, spreads, vector_widths(chunk)):
                    yield count_symbols(quantised.values, quantised.runs(spreads))


def _curve(
    profile: Profile, steps: list[int], held_back: Sequence[HeldBack], device: torch.device, checkpoint: Checkpoint
) -> Iterator[CurvePoint]:
    noise = checkpoint.once("noise", partial(_rounding_noise, held_back)).get("kls", 0)

    def point_at(step: int) -> CurvePoint:
        measured, kl = checkpoint.once(f"step-{step}", partial(_measure, profile, step, held_back, device)), None
        if (kls := measured.get("kls")) is not None:
            # Among so few texts, a mean would be that of one or two tokens of the hardest. Where nearly all is noise,
            # the difference is too uncertain to go by.
            kl = float(max(np.median((kls - noise).numpy()), np.median(kls.numpy()) / 4, 1e-12))
        return CurvePoint(size_of(step), kl, float(measured["ratio"]))

    for step in track(steps, "Measuring the curve (stage 3 of 3)", len(steps)):
        yield (point := point_at(step))
    for octaves in range(1, _MORE_OCTAVES + 1):
        if point.kl and point.kl < max(PRESET_KL.values()):
            yield (point := point_at(steps[-1] + octaves * INDICES_PER_OCTAVE))


def _rounding_noise(held_back: Sequence[HeldBack]) -> Tensors:
    """A model that computes in 16 bits rounds differently after any change to its cache. That KL is not the codec's."""
    if all(part.element_size() >= 4 for case in held_back for part in case.cache.parts()):
        return {}
    generator = torch.Generator().manual_seed(0)

    def nudged(cache: KVCache) -> KVCache:
        for part in (cache := cache.copy()).parts():
            change = torch.randn(part.shape, generator=generator) * torch.finfo(part.dtype).eps / 8
            part.copy_(part.float() * (1 + change))
        return cache

    return _kls(held_back, lambda number: nudged(held_back[number].cache))


def _kls(held_back: Sequence[HeldBack], stand_in: Callable[[int], KVCache]) -> Tensors:
    """If there are probes, `kls` has each one's mean."""
    means = [
        float(by_token.mean())
        for number, case in enumerate(held_back)
        if case.divergences
        for by_token in case.divergences(stand_in(number)).values()
    ]
    return {"kls": torch.tensor(means, dtype=torch.float64)} if means else {}


def _measure(profile: Profile, step: int, held_back: Sequence[HeldBack], device: torch.device) -> Tensors:
    """The `ratio`, and `_kls`."""
    codec, caches = TransformCodec(TransformSettings(step=size_of(step)), profile), [case.cache for case in held_back]
    restored = {number: case.cache.copy() for number, case in enumerate(held_back) if case.divergences}
    values = stored = 0
    for group, number, chunks in _by_group(caches, codec):
        if not chunks:
            continue
        block = caches[number].select(layers=profile.groups[group]).copy(device)
        view = DenseView(block)
        packed = (
            b"".join(pack_frame(representation_of(codec, False), chunk, *payload))
            for chunk, payload in zip(chunks, codec.encode_batch(view, chunks), strict=True)
        )
        frames = [Frame.open(Record(memoryview(data))) for data in packed]
        values += sum(chunk.values for chunk in chunks)
        stored += sum(frame.stored_bytes for frame in frames)
        if number in restored:
            for fault in filter(None, codec.decode_batch(frames, view)):
                raise fault
            restored[number].write(block)
    return _kls(held_back, restored.pop) | {"ratio": torch.tensor([2 * values / stored], dtype=torch.float64)}

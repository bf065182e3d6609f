"""`transform`: its settings, and its payload."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from math import log2
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta

from kvcompress.codecs.base import Codec, DirectCodec, Settings
from kvcompress.codecs.entropy import Buffer, native_errors
from kvcompress.codecs.lossless import LosslessCodec
from kvcompress.codecs.on_device import DeviceCodec, DeviceCoder
from kvcompress.codecs.payload import PayloadReader
from kvcompress.codecs.transform.analysis import Analysed, Analyses, analyse
from kvcompress.codecs.transform.plan import MOST_DROPPED, Plan, plan_for
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_info import ProfileInfo
from kvcompress.codecs.transform.quantiser import Quantised, quantise
from kvcompress.codecs.transform.rows import vector_widths
from kvcompress.codecs.transform.side import FRAME_TOKENS, Side, stripe_sizes, token_steps
from kvcompress.codecs.transform.sink import read_sink
from kvcompress.codecs.transform.synthesis import Decoded, synthesise
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, index_of, size_of
from kvcompress.codecs.transform.version1 import read_version1
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import FormatError, ProfileError, UnsupportedError, UsageError
from kvcompress.core.layout import Layout
from kvcompress.core.progress import log, warn_once
from kvcompress.core.view import KVView, MemoryView
from kvcompress.kernels import _native
from kvcompress.kernels.cpu import active_kernel, multiplies_natively
from kvcompress.runtime.device import Workspace

# The KL that each preset aims to stay under, in nats per token.
PRESET_KL = {"fine": 0.003, "default": 0.008, "small": 0.025, "tiny": 0.07}
# The curve is the median probe's, and the hardest kinds of text have about twice its KL. By the profile's version:
# the first keeps its steps, which its stored entries are named by.
_MARGINS = {1: 0.9, 2: 0.5}

_MIN_STEP, _MAX_STEP = 1e-12, 1e6
_STEPS = range(index_of(_MIN_STEP) + 1, index_of(_MAX_STEP))
# About how fast size falls with the step, both on a log scale.
_SIZE_SLOPE = 0.8
_EXACT = b"\0"


class TransformSettings(Settings, frozen=True):
    preset: str | None = None
    step: Annotated[float, Meta(ge=_MIN_STEP, le=_MAX_STEP)] | None = None
    ratio: Annotated[float, Meta(ge=1, le=10_000)] | None = None

    def __post_init__(self) -> None:
        if self.preset is not None and self.preset not in PRESET_KL:
            raise ValueError(f"unknown preset {self.preset!r}; choose from {', '.join(PRESET_KL)}")
        if (self.preset, self.step, self.ratio).count(None) < 2:
            raise ValueError("give only one of a preset, a step and a ratio")


class TransformCodec(DeviceCodec):
    """`step` is a log-scale index. With a ratio it is None until `fitted`, and the profile's curve stands in."""

    name = "transform"
    lossy = True
    needs_profile = True
    settings_type = TransformSettings
    format_version = 2
    longest_frame = FRAME_TOKENS
    profile: Profile

    def __init__(self, settings: TransformSettings | None = None, profile: Profile | None = None) -> None:
        if profile is None:
            raise ProfileError("the transform codec needs a profile")
        settings, self.step = settings or TransformSettings(), None
        if settings.ratio is None:
            self.step = _index_within_limits(settings.step or _checked_step(profile, settings.preset or "default"))
            settings = TransformSettings(step=float(f"{size_of(self.step):.3g}"))
        self._analyse: Callable[[KVCache, Profile, int, int, int], Analysed] = analyse
        self._end = 0  # of the cache that a batch is from
        super().__init__(settings, profile)

    def for_format(self, version: int) -> Codec:
        return _Version1(self) if version < 2 else self

    def fitted(self, raw_bytes: int, size_with: Callable[[Codec], int]) -> Codec:
        """The finest step that meets the ratio. Past the curve's end quality is unknown, so it goes no further."""
        if self.step is not None or not raw_bytes:
            return self
        allowed, coarsest = raw_bytes / self.settings.ratio, _index_within_limits(self.profile.info.step_for_ratio(1e9))
        too_fine, enough, step = _STEPS.start - 1, coarsest + 1, self._step_for(2)
        analyses = Analyses(step)
        while enough - too_fine > 1:
            size = size_with(self._at(step, analyses))
            too_fine, enough = (too_fine, step) if size <= allowed else (step, enough)
            guess = step + round(INDICES_PER_OCTAVE * log2(size / allowed) / _SIZE_SLOPE)
            step = min(max(guess, too_fine + 1), enough - 1)
        if enough > coarsest:
            log.warning("This cache is too short or too unusual for %s, and reaches %.1f.", self.spec, raw_bytes / size)
        return self._at(min(enough, coarsest), analyses)

    def layer_groups(self, layout: Layout) -> list[tuple[int, ...]]:
        return [self.profile.groups[number] for number in self.profile.groups_in(layout)]

    def prepare(self, part: Layout, device: torch.device, *, encoding: bool = False) -> None:
        matrices = self.profile.matrices
        for group, columns in self.profile.columns(part):
            kept = self.plan(group, part).kept
            (matrices.native_synthesis if multiplies_natively() else matrices.float_synthesis)(group, kept, columns)
            if encoding:
                matrices.host_analysis(group, kept)

    def least_bytes(self, layout: Layout) -> int:
        self.profile.group_of(layout)  # so the profile bounds the width
        return min(layout.tokens, super().least_bytes(layout))

    def runs_natively(self, device: torch.device) -> bool:
        return multiplies_natively()

    def device_coder(self, view: MemoryView, workspace: Workspace) -> DeviceCoder:
        from kvcompress.codecs.transform.device.coder import TransformCoder

        return TransformCoder(self, view, workspace)

    def plan(self, group: int, layout: Layout) -> Plan:
        """For a cache with the dtypes of `layout`."""
        item_size = next(tensor.item_size for layer in layout.layers.values() for tensor in layer.tensors)
        return plan_for(self.profile, group, self._step_for(item_size))

    def accepts(self, step: int) -> bool:
        """Whether one of its payloads may have this step."""
        return step in _STEPS and (self.settings.ratio is not None or step == self.step)

    def encode_batch(self, view: KVView, chunks: Iterable[Layout]) -> Iterator[list[Buffer]]:
        for_view = copy(self)
        for_view._end = view.cache_end
        return DeviceCodec.encode_batch(for_view, view, chunks)

    def encode_pieces(self, block: KVCache) -> list[Buffer]:
        if block.tokens > FRAME_TOKENS:
            raise UsageError(f"a frame of {self.name} holds at most {FRAME_TOKENS} tokens")
        group, end = self.profile.group_of(block.layout), max(self._end, block.layout.end)
        plan, spreads = self.plan(group, block.layout), self.profile.spreads(group)
        analysed = self._analyse(block, self.profile, group, plan.kept, end)
        dropped = float(analysed.dropped.max(initial=0)) / size_of(2 * plan.step)
        if plan.kept < len(spreads) and not dropped <= MOST_DROPPED:  # true of NaN too
            plan = plan._replace(kept=len(spreads))
            analysed = self._analyse(block, self.profile, group, plan.kept, end)
        quantised = quantise(analysed, plan, spreads, vector_widths(block.layout))
        if quantised is None:  # nothing is ever clipped
            return [_EXACT, *LosslessCodec().encode_pieces(block)]
        return self.write_integers(quantised, group)

    def write_integers(self, quantised: Quantised, group: int) -> list[Buffer]:
        side, values = quantised
        tables, choices = self.profile.coder.tables, side.tables(self.profile.spreads(group))
        return side.payload(_native.encode_stripes(tables, active_kernel(), choices, side.per_stream, values))

    def decode_into(self, payload: memoryview, layout: Layout, target: KVCache) -> None:
        group = self.profile.group_of(layout)
        if payload[:1] == _EXACT:
            return LosslessCodec().decode_into(payload[1:], layout, target)
        synthesise(self.read_integers(payload, layout), layout, self.profile, group, target)

    def shortened(self, payload: memoryview, layout: Layout, end: int) -> list[Buffer]:
        """Links only lead back, so the first tokens keep their integers, and nothing more is lost."""
        if payload[:1] == _EXACT:
            return [_EXACT, *LosslessCodec().shortened(payload[1:], layout, end)]
        whole = Quantised(Side.read(payload, layout)[0], self.read_integers(payload, layout).values)
        first = whole.first_tokens(len(whole.side.tokens) - (layout.end - end))
        return self.write_integers(first, self.profile.group_of(layout))

    def read_integers(self, payload: memoryview, layout: Layout) -> Decoded:
        side, bounds = Side.read(payload, layout)
        if not self.accepts(side.step):
            raise FormatError("its payload does not match its codec")
        choices = side.tables(self.profile.spreads(self.profile.group_of(layout)))
        values = np.empty(len(side.tokens) * side.kept, np.int32)
        with native_errors():
            tables = self.profile.coder.tables
            _native.decode_stripes(tables, active_kernel(), choices, side.per_stream, payload, bounds, values)
        sinks, order = read_sink(side.sink, vector_widths(layout)), np.argsort(side.tokens["place"])
        steps = token_steps(side.step, side.tokens["step_class"])
        return Decoded(sinks, side.kept, values, stripe_sizes(len(order)), order, steps, side.links)

    def _step_for(self, item_size: int) -> int:
        if self.step is not None:
            return self.step
        return _index_within_limits(self.profile.info.step_for_ratio(self.settings.ratio * 2 / item_size))

    def _at(self, step: int, analyses: Analyses) -> "TransformCodec":
        codec = TransformCodec(self.settings, self.profile)
        codec.step, codec._analyse = step, analyses
        return codec


class _Version1(DirectCodec):
    name = "transform"
    lossy = True
    needs_profile = True
    profile: Profile

    def __init__(self, current: TransformCodec) -> None:
        super().__init__(current.settings, current.profile)
        self._current = current

    def layer_groups(self, layout: Layout) -> list[tuple[int, ...]]:
        return self._current.layer_groups(layout)

    def least_bytes(self, layout: Layout) -> int:
        return self._current.least_bytes(layout)

    def runs_natively(self, device: torch.device) -> bool:
        return multiplies_natively()

    def encode_pieces(self, block: KVCache) -> list[Buffer]:
        raise UnsupportedError("format 1 is only read")

    def decode_into(self, payload: memoryview, layout: Layout, target: KVCache) -> None:
        group, reader = self.profile.group_of(layout), PayloadReader(payload)
        kind = reader.number("u1")
        if kind == 0:
            return LosslessCodec().for_format(1).decode_into(reader.rest(), layout, target)
        step = reader.number("<i2")
        if kind != 1 or not self._current.accepts(step):
            raise FormatError("its payload does not match its codec")
        synthesise(read_version1(reader, step, layout, self.profile, group), layout, self.profile, group, target)


def preset_step(info: ProfileInfo, preset: str) -> float:
    return info.step_for_kl(_MARGINS[info.version] * PRESET_KL[preset])


def _checked_step(profile: Profile, preset: str) -> float:
    aim = _MARGINS[profile.info.version] * PRESET_KL[preset]
    step, measured = preset_step(profile.info, preset), [point.kl for point in profile.info.curve if point.kl]
    off_curve = f"transform:{preset} needs the step for a KL of {aim:.2g}, but profile {profile.id} was measured only"
    if aim < min(measured):
        warn_once(f"{off_curve} down to {min(measured):.2g}, so its step is an estimate. `kvcompress eval` checks it.")
    elif aim > max(measured):
        warn_once(f"{off_curve} up to {max(measured):.2g}. It stops there, so caches are larger than they need be.")
    return step


def _index_within_limits(step: float) -> int:
    return min(max(index_of(step), _STEPS[0]), _STEPS[-1])

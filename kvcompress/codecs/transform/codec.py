"""`transform`: its settings, and its payload."""

import struct
from collections.abc import Callable
from math import log2
from typing import Annotated

import torch
from msgspec import Meta

from kvcompress.codecs.base import Codec, DirectCodec, Settings
from kvcompress.codecs.entropy import Buffer
from kvcompress.codecs.kernels import multiplies_natively
from kvcompress.codecs.lossless import LosslessCodec
from kvcompress.codecs.payload import PayloadReader
from kvcompress.codecs.transform.analysis import analyse
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.quantiser import Quantised, quantise, runs_of
from kvcompress.codecs.transform.rows import columns_of
from kvcompress.codecs.transform.side import Side
from kvcompress.codecs.transform.synthesis import synthesise
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, index_of, size_of
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import FormatError, ProfileError
from kvcompress.core.layout import Layout
from kvcompress.core.progress import log

# The KL that each preset stays under on ordinary text, in nats per token.
PRESET_KL = {"fine": 0.003, "default": 0.008, "small": 0.025, "tiny": 0.07}
# The curve is measured on a dozen texts, and other text differs, so a preset aims this much lower.
_MARGIN = 0.9

_MIN_STEP, _MAX_STEP = 1e-12, 1e6
_STEPS = range(index_of(_MIN_STEP) + 1, index_of(_MAX_STEP))
# About how fast size falls with the step, both on a log scale.
_SIZE_SLOPE = 0.8
_EXACT, _TRANSFORMED = 0, 1


class TransformSettings(Settings, frozen=True):
    preset: str | None = None
    step: Annotated[float, Meta(ge=_MIN_STEP, le=_MAX_STEP)] | None = None
    ratio: Annotated[float, Meta(ge=1, le=10_000)] | None = None

    def __post_init__(self) -> None:
        if self.preset is not None and self.preset not in PRESET_KL:
            raise ValueError(f"unknown preset {self.preset!r}; choose from {', '.join(PRESET_KL)}")
        if (self.preset, self.step, self.ratio).count(None) < 2:
            raise ValueError("give only one of a preset, a step and a ratio")


class TransformCodec(DirectCodec):
    """`step` is a log-scale index. With a ratio it is None until `fitted`, and the profile's curve stands in."""

    name = "transform"
    lossy = True
    needs_profile = True
    settings_type = TransformSettings
    profile: Profile

    def __init__(self, settings: TransformSettings | None = None, profile: Profile | None = None) -> None:
        if profile is None:
            raise ProfileError("the transform codec needs a profile")
        settings, self.step = settings or TransformSettings(), None
        if settings.ratio is None:
            size = settings.step or profile.info.step_for_kl(_MARGIN * PRESET_KL[settings.preset or "default"])
            self.step = _index_within_limits(size)
            settings = TransformSettings(step=float(f"{size_of(self.step):.3g}"))
        super().__init__(settings, profile)

    def fitted(self, raw_bytes: int, size_with: Callable[[Codec], int]) -> Codec:
        """The finest step that meets the ratio. Past the curve's end quality is unknown, so it goes no further."""
        if self.step is not None or not raw_bytes:
            return self
        allowed, coarsest = raw_bytes / self.settings.ratio, _index_within_limits(self.profile.info.step_for_ratio(1e9))
        too_fine, enough, step = _STEPS.start - 1, coarsest + 1, self._step_for(2)
        while enough - too_fine > 1:
            size = size_with(self._at(step))
            too_fine, enough = (too_fine, step) if size <= allowed else (step, enough)
            guess = step + round(INDICES_PER_OCTAVE * log2(size / allowed) / _SIZE_SLOPE)
            step = min(max(guess, too_fine + 1), enough - 1)
        if enough > coarsest:
            log.warning("This cache is too short or too unusual for %s, and reaches %.1f.", self.spec, raw_bytes / size)
        return self._at(min(enough, coarsest))

    def layer_groups(self, layout: Layout) -> list[tuple[int, ...]]:
        return [self.profile.groups[number] for number in self.profile.groups_in(layout)]

    def prepare(self, part: Layout, device: torch.device, *, encoding: bool = False) -> None:
        matrices, natively = self.profile.matrices, multiplies_natively(device)
        for group, indices in enumerate(self.profile.groups):
            whole = self.profile.shape.select(layers=indices)
            if not (ours := whole.shared_with(part)).layers:
                continue
            columns = columns_of(ours, whole)
            matrices.native_synthesis(group, columns) if natively else matrices.synthesis(group, device, columns)
            if encoding:
                matrices.native_analysis(group) if natively else matrices.analysis(group, device)

    def least_bytes(self, layout: Layout) -> int:
        self._group_of(layout)  # so the profile bounds the width
        return min(layout.tokens, super().least_bytes(layout))

    def runs_natively(self, device: torch.device) -> bool:
        return multiplies_natively(device)

    def encode_pieces(self, block: KVCache) -> list[Buffer]:
        group, step = self._group_of(block.layout), self._step_for(next(block.parts()).element_size())
        quantised = quantise(analyse(block, self.profile, group), step)
        if quantised is None:  # nothing is ever clipped
            return [bytes([_EXACT]), *LosslessCodec().encode_pieces(block)]
        runs = runs_of(step, quantised.side, block.layout, self.profile, group)
        stream = self.profile.coder.encode(quantised.values, runs)
        return [struct.pack("<Bh", _TRANSFORMED, step), quantised.side.pack(), stream]

    def decode_into(self, payload: memoryview, layout: Layout, target: KVCache) -> None:
        group, reader = self._group_of(layout), PayloadReader(payload)
        kind = reader.number("u1")
        if kind == _EXACT:
            return LosslessCodec().decode_into(reader.rest(), layout, target)
        step = reader.number("<i2")
        if kind != _TRANSFORMED or step not in _STEPS or (self.settings.ratio is None and step != self.step):
            raise FormatError("its payload does not match its codec")
        side = Side.read(reader, layout)
        values = self.profile.coder.decode(reader.rest(), runs_of(step, side, layout, self.profile, group))
        synthesise(Quantised(step, side, values), layout, self.profile, group, target)

    def _step_for(self, item_size: int) -> int:
        if self.step is not None:
            return self.step
        return _index_within_limits(self.profile.info.step_for_ratio(self.settings.ratio * 2 / item_size))

    def _at(self, step: int) -> "TransformCodec":
        codec = TransformCodec(self.settings, self.profile)
        codec.step = step
        return codec

    def _group_of(self, layout: Layout) -> int:
        groups = self.profile.groups_in(layout)
        if len(groups) != 1:
            raise FormatError("it does not hold exactly one of its profile's groups")
        return groups[0]


def _index_within_limits(step: float) -> int:
    return min(max(index_of(step), _STEPS[0]), _STEPS[-1])

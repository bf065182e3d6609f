"""`transform`: its settings, and its payload."""

import struct
from typing import Annotated

import torch
from msgspec import Meta

from kvcompress.codecs.base import Codec, Settings
from kvcompress.codecs.lossless import LosslessCodec
from kvcompress.codecs.payload import PayloadReader
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.quantiser import Quantised, analyse, band_count, reconstruct, runs_of
from kvcompress.codecs.transform.rows import sink_count, vector_widths
from kvcompress.codecs.transform.tables import index_of, size_of
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import FormatError, ProfileError
from kvcompress.core.layout import Layout

# The KL that each preset aims at, in nats per token, on the text that calibration held back.
PRESET_KL = {"fine": 0.003, "default": 0.008, "small": 0.025, "tiny": 0.07}

_MIN_STEP, _MAX_STEP = 1e-12, 1e6
_EXACT, _TRANSFORMED = 0, 1


class TransformSettings(Settings, frozen=True):
    preset: str | None = None
    step: Annotated[float, Meta(ge=_MIN_STEP, le=_MAX_STEP)] | None = None

    def __post_init__(self) -> None:
        if self.preset is not None and self.preset not in PRESET_KL:
            raise ValueError(f"unknown preset {self.preset!r}; choose from {', '.join(PRESET_KL)}")
        if self.preset is not None and self.step is not None:
            raise ValueError("give a preset or a step, not both")


class TransformCodec(Codec):
    name = "transform"
    lossy = True
    needs_profile = True
    settings_type = TransformSettings
    profile: Profile

    def __init__(self, settings: TransformSettings | None = None, profile: Profile | None = None) -> None:
        if profile is None:
            raise ProfileError("the transform codec needs a profile")
        settings = settings or TransformSettings()
        step = settings.step or profile.info.step_for_kl(PRESET_KL[settings.preset or "default"])
        self.step = min(max(index_of(step), index_of(_MIN_STEP) + 1), index_of(_MAX_STEP) - 1)
        super().__init__(TransformSettings(step=float(f"{size_of(self.step):.3g}")), profile)

    def layer_groups(self, layout: Layout) -> list[tuple[int, ...]]:
        return [self.profile.groups[number] for number in self.profile.groups_in(layout)]

    def encode(self, block: KVCache) -> bytes:
        group = self._group_of(block.layout)
        quantised = analyse(block, self.profile, group).quantise(self.step)
        if quantised is None:  # nothing is ever clipped
            return bytes([_EXACT]) + LosslessCodec().encode(block)
        runs = runs_of(self.step, quantised.shifts, block.layout, self.profile, group)
        side = quantised.shifts.tobytes() + quantised.sink_steps.astype("<i2").tobytes()
        return struct.pack("<Bh", _TRANSFORMED, self.step) + side + self.profile.coder.encode(quantised.values, runs)

    def decode(self, payload: memoryview, layout: Layout, device: torch.device) -> KVCache:
        return self.decode_part(payload, layout, layout, device)

    def decode_part(self, payload: memoryview, layout: Layout, part: Layout, device: torch.device) -> KVCache:
        group, reader = self._group_of(layout), PayloadReader(payload)
        kind = reader.number("u1")
        if kind == _EXACT:
            return LosslessCodec().decode_part(reader.rest(), layout, part, device)
        if kind != _TRANSFORMED or reader.number("<i2") != self.step:
            raise FormatError("its payload does not match its codec")
        shifts = reader.array("i1", band_count(self.profile, group))
        sinks, vectors = sink_count(layout), len(vector_widths(layout))
        sink_steps = reader.array("<i2", sinks * vectors).reshape(sinks, vectors).copy()
        values = self.profile.coder.decode(reader.rest(), runs_of(self.step, shifts, layout, self.profile, group))
        return reconstruct(Quantised(self.step, shifts, sink_steps, values), layout, part, self.profile, group, device)

    def _group_of(self, layout: Layout) -> int:
        groups = self.profile.groups_in(layout)
        if len(groups) != 1:
            raise FormatError("it does not hold exactly one of its profile's groups")
        return groups[0]

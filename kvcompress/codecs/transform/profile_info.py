"""A profile's metadata: what it is for, and what each step costs. Needs no torch."""

from math import log
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from kvcompress.codecs.frame_header import PackedLayout
from kvcompress.core.errors import FormatError, ProfileError
from kvcompress.core.files import PathLike
from kvcompress.core.layout import Count, ModelId, Rope
from kvcompress.core.tensor_file import open_tensors, parse_header

VERSION = 1
INFO_KEY, ID_KEY, CREATED_KEY = "kvcompress.profile", "kvcompress.id", "kvcompress.created"

_Positive = Annotated[float, Meta(gt=0)]


class CurvePoint(Struct, frozen=True):
    """Measured on text that calibration held back. `kl` is in nats per token; `ratio` is against 16-bit values."""

    step: _Positive
    kl: _Positive
    ratio: _Positive


class Calibration(Struct, frozen=True):
    """How the profile was made. A `quick` one is never chosen in place of a full one."""

    quick: bool
    source: str
    texts: Count
    text_tokens: Count
    gradients: bool = True


class ProfileInfo(Struct, frozen=True):
    version: int
    model: ModelId | None
    shape: PackedLayout
    groups: list[list[Count]]
    ropes: list[Rope]
    rotated: dict[Count, dict[str, Count]]  # by layer and tensor, an index into `ropes`
    calibration: Calibration
    curve: list[CurvePoint] = []

    def step_for_kl(self, kl: float) -> float:
        """Interpolates the curve. Below it, KL goes with the step's square; above it, the last step is kept."""
        if not self.curve:
            raise ProfileError("this profile has no measured curve, so it has no presets; give transform:step=S")
        finest = self.curve[0]
        if kl <= finest.kl:
            return float(finest.step * (kl / finest.kl) ** 0.5)
        kls = np.maximum.accumulate([point.kl for point in self.curve])
        return float(np.exp(np.interp(log(kl), np.log(kls), np.log([point.step for point in self.curve]))))


class ProfileHeader(NamedTuple):
    id: str
    created: str  # ISO 8601, UTC
    info: ProfileInfo
    info_json: str  # as it was hashed


def is_profile(path: PathLike) -> bool:
    with open_tensors(path, ".kvc file, dump or profile") as file:
        return INFO_KEY in (file.metadata() or {})


def read_profile_header(path: PathLike) -> ProfileHeader:
    with open_tensors(path, "profile") as file:
        metadata = file.metadata() or {}
    if not {INFO_KEY, ID_KEY, CREATED_KEY} <= metadata.keys():
        raise FormatError(f"{path} is not a profile; `kvcompress calibrate` makes one")
    info = parse_header(metadata[INFO_KEY], ProfileInfo, VERSION, path)
    return ProfileHeader(metadata[ID_KEY], metadata[CREATED_KEY], info, metadata[INFO_KEY])

"""A profile's metadata: what it is for, and what each step costs. Needs no torch."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from math import log
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from kvcompress.codecs.frame_header import PackedLayout
from kvcompress.core.errors import FormatError, ProfileError
from kvcompress.core.files import PathLike
from kvcompress.core.layout import Count, ModelId, Rope
from kvcompress.core.tensor_file import open_tensors, parse_header, tensor_extents

VERSION = 2
INFO_KEY, ID_KEY, CREATED_KEY = "kvcompress.profile", "kvcompress.id", "kvcompress.created"

_CHUNK_BYTES = 2**20

_Positive = Annotated[float, Meta(gt=0)]


class CurvePoint(Struct, frozen=True):
    """Measured on text that calibration held back. `ratio` is against 16-bit values."""

    step: _Positive
    kl: _Positive | None  # the median probe's, in nats per token; None if there was no model to measure it with
    ratio: _Positive


class Calibration(Struct, frozen=True):
    """How the profile was made. A `quick` or `kvtc` one is never chosen in place of a full one."""

    quick: bool
    source: str
    texts: Count
    text_tokens: Count
    gradients: bool = True
    kvtc: bool = False

    @property
    def is_full(self) -> bool:
        return not (self.quick or self.kvtc)


class ProfileInfo(Struct, frozen=True):
    version: int
    model: ModelId | None
    shape: PackedLayout
    groups: list[list[Count]]
    ropes: list[Rope]
    rotated: dict[Count, dict[str, Count]]  # by layer and tensor, an index into `ropes`
    calibration: Calibration
    curve: list[CurvePoint] = []

    @property
    def has_presets(self) -> bool:
        return any(point.kl for point in self.curve)

    @property
    def is_starved(self) -> bool:
        """With fewer tokens than a group has channels, some directions were never seen."""
        layers = self.shape.unpack().layers
        widths = (sum(layers[index].row_width for index in group if index in layers) for group in self.groups)
        return self.calibration.text_tokens < max(widths, default=0)

    @property
    def is_preferred(self) -> bool:
        """Over newer ones that are not."""
        return self.has_presets and not self.is_starved

    def step_for_kl(self, kl: float) -> float:
        """Interpolates the curve. Below it, KL goes with the step's square; above it, the last step is kept."""
        points = [(point.step, point.kl) for point in self.curve if point.kl]
        if not points:
            raise ProfileError(
                "this profile was made without the model, so no quality was measured and it has no presets; "
                "give transform:ratio=R or transform:step=S"
            )
        steps, kls = np.log(points).T
        kls = np.maximum.accumulate(kls)
        return float(np.exp(np.interp(log(kl), kls, steps) + min(log(kl) - kls[0], 0) / 2))

    def step_for_ratio(self, ratio: float) -> float:
        """Below the curve, halving the step costs a bit a value; above it, the last step is kept."""
        if not self.curve:
            raise ProfileError("this profile has no measured curve; give transform:step=S")
        steps, ratios = np.log([(point.step, point.ratio) for point in self.curve]).T
        more_bits = max(16 / ratio - 16 / self.curve[0].ratio, 0)
        return float(np.exp(np.interp(log(ratio), np.maximum.accumulate(ratios), steps)) / 2**more_bits)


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


def content_id(info_json: str, names: Iterable[str], bytes_in: Callable[[str], Iterable[bytes | memoryview]]) -> str:
    """`bytes_in` gives a tensor's bytes, in pieces."""
    digest = hashlib.sha256(info_json.encode())
    for name in sorted(names):
        digest.update(name.encode())
        for piece in bytes_in(name):
            digest.update(piece)
    return digest.hexdigest()[:16]


def verify_profile(path: PathLike, header: ProfileHeader) -> None:
    """That its contents match its id."""
    with Path(path).open("rb") as file:
        extents = tensor_extents(file)

        def bytes_in(name: str) -> Iterator[bytes]:
            file.seek(extents[name].start)
            return (file.read(min(_CHUNK_BYTES, extents[name].stop - at)) for at in extents[name][::_CHUNK_BYTES])

        if content_id(header.info_json, extents, bytes_in) != header.id:
            raise FormatError(f"{path} is damaged: its contents do not match its id")

"""Cuts a cache into frames, and codes them one at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from msgspec.structs import replace

from kvcompress.codecs.base import Codec
from kvcompress.codecs.frame_header import Frame, Representation, pack_frame
from kvcompress.codecs.lossless import LosslessCodec
from kvcompress.codecs.registry import parse_spec
from kvcompress.codecs.transform.profile_home import ProfileLike, profile_with_id
from kvcompress.core.cache import CacheSource, KVCache
from kvcompress.core.errors import FormatError, InputError, MismatchError, UnsupportedError, UsageError
from kvcompress.core.layout import LayerLayout, Layout
from kvcompress.core.tensors import is_finite

FRAME_TOKENS = 256


def representation_of(codec: Codec, derived: bool) -> Representation:
    return Representation(codec.spec, codec.profile.id if codec.profile else None, derived)


def plan_frames(layout: Layout, codec: Codec, frame_tokens: int = FRAME_TOKENS) -> list[Layout]:
    """Each frame's layout, earliest positions first, then states. Cuts fall on multiples of `frame_tokens`."""
    if frame_tokens < 1:
        raise UsageError("a frame must hold at least one token")
    parts = []
    for group in codec.layer_groups(layout):
        first = layout.positions(group[0]).start
        cuts = range(first - first % frame_tokens + frame_tokens, layout.end, frame_tokens)
        for start, end in pairwise(sorted({first, *cuts, max(first, layout.end - codec.exact_tokens), layout.end})):
            part = layout.select(layers=group, start=start, end=end)
            parts.append(replace(part, layers={i: replace(layer, states=()) for i, layer in part.layers.items()}))
    parts.sort(key=lambda part: part.start)
    for index, layer in layout.layers.items():
        if layer.states:
            parts.append(replace(layout, start=layout.end, layers={index: LayerLayout(states=layer.states)}))
    return parts


def encode_frames(source: CacheSource, codec: Codec, frame_tokens: int = FRAME_TOKENS) -> Iterator[bytes]:
    for part in plan_frames(source.layout, codec, frame_tokens):
        is_recent = part.start >= source.layout.end - codec.exact_tokens
        yield encode_frame(source.read(part), LosslessCodec() if is_recent else codec)


@torch.no_grad()
def encode_frame(block: KVCache, codec: Codec) -> bytes:
    """`block` is one part of `plan_frames`. State is kept exactly, whatever the codec."""
    if not block.tokens:
        codec = LosslessCodec()
    if codec.lossy:
        _require_finite(block, codec)
    return pack_frame(representation_of(codec, block.layout.lossy), block.layout, codec.encode(block))


def _require_finite(block: KVCache, codec: Codec) -> None:
    for index, layer in block.layers.items():
        for name, tensor in layer.tensors.items():
            if not is_finite(tensor):
                head, token, _ = (~tensor.float().isfinite()).nonzero()[0].tolist()
                raise InputError(
                    f"layer {index} has NaN or infinity in its {name} (head {layer.first_head + head}, position "
                    f"{block.layout.start + token}), which {codec.name} cannot code; lossless keeps such values"
                )


@torch.no_grad()
def decode_frame(frame: Frame, codec: Codec, device: torch.device, only: Layout | None = None) -> KVCache:
    """`codec` is the one that the frame names. `only` limits the result to its layers and heads."""
    layout = replace(frame.layout, lossy=codec.lossy or frame.representation.derived)
    try:
        if only is None or (part := layout.shared_with(only)) == layout:
            return codec.decode(frame.payload, layout, device)
        return codec.decode_part(frame.payload, layout, part, device) if part.layers else KVCache.of(part, {})
    except MismatchError as error:
        raise FormatError(f"it does not fit its own profile: {error}") from None


class FrameDecoder:
    """Decodes frames of any representation. Without `profile`, each frame's is looked for in the data folder.

    `known` is a codec to use for its own frames, which need not be registered.
    """

    def __init__(self, profile: ProfileLike | None = None, known: Codec | None = None) -> None:
        self._profile = profile
        self._codecs = {representation_of(known, derived): known for derived in (False, True)} if known else {}

    def codec(self, representation: Representation) -> Codec:
        if representation not in self._codecs:
            try:
                codec_type, settings = parse_spec(representation.codec)
            except UsageError as error:
                raise UnsupportedError(f"it was written with a codec that this kvcompress lacks: {error}") from None
            if codec_type.needs_profile != (representation.profile is not None):
                raise FormatError("its codec and its profile do not go together")
            profile = None if representation.profile is None else profile_with_id(representation.profile, self._profile)
            self._codecs[representation] = codec_type(settings, profile)
        return self._codecs[representation]

    def decode(self, frame: Frame, device: torch.device | str = "cpu", only: Layout | None = None) -> KVCache:
        return decode_frame(frame, self.codec(frame.representation), torch.device(device), only)

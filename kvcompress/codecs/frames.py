"""Cuts a cache into frames, and codes them one at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from msgspec.structs import replace

from kvcompress.codecs.base import Codec
from kvcompress.codecs.frame_header import Frame, Representation, pack_frame
from kvcompress.codecs.lossless import LosslessCodec
from kvcompress.codecs.records import Pieces
from kvcompress.codecs.registry import parse_spec
from kvcompress.codecs.transform.profile_home import ProfileLike, profile_with_id
from kvcompress.core import limits
from kvcompress.core.cache import CacheSource, KVCache
from kvcompress.core.errors import FormatError, InputError, MismatchError, UnsupportedError, UsageError
from kvcompress.core.host_cache import for_frames
from kvcompress.core.layout import LayerLayout, Layout
from kvcompress.core.tensors import is_finite
from kvcompress.core.threads import map_in_threads, thread_count

FRAME_TOKENS = 256

_WORTH_THREADS = 2**21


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
            stateless = {i: replace(layer, states=()) for i, layer in part.layers.items() if layer.states}
            parts.append(replace(part, layers=part.layers | stateless))
    parts.sort(key=lambda part: part.start)
    for index, layer in layout.layers.items():
        if layer.states:
            parts.append(replace(layout, start=layout.end, layers={index: LayerLayout(states=layer.states)}))
    return parts


def coding_threads(codec: Codec, device: torch.device, raw_bytes: int) -> int:
    """How many frames to code at once."""
    return thread_count() if raw_bytes >= _WORTH_THREADS and codec.runs_natively(device) else 1


def encode_frames(source: CacheSource, codec: Codec, frame_tokens: int = FRAME_TOKENS) -> Iterator[Pieces]:
    def encode(block: KVCache) -> Pieces:
        is_recent = block.layout.start >= source.layout.end - codec.exact_tokens
        return encode_frame(block, LosslessCodec() if is_recent else codec)

    device = source.device if isinstance(source, KVCache) else torch.device("cpu")
    read = (for_frames(source) if isinstance(source, KVCache) else source).read
    blocks = map(read, plan_frames(source.layout, codec, frame_tokens))
    return map_in_threads(encode, blocks, coding_threads(codec, device, source.layout.nbytes))


@torch.no_grad()
def encode_frame(block: KVCache, codec: Codec) -> Pieces:
    """`block` is one part of `plan_frames`. State is kept exactly, whatever the codec."""
    if not block.tokens:
        codec = LosslessCodec()
    if block.nbytes > limits.FRAME_BYTES:
        raise InputError("a frame would pass 4 GiB; use fewer tokens per frame")
    if codec.lossy:
        _require_finite(block, codec)
    return pack_frame(representation_of(codec, block.layout.lossy), block.layout, *codec.encode_pieces(block))


def _require_finite(block: KVCache, codec: Codec) -> None:
    for index, layer in block.layers.items():
        for name, tensor in layer.tensors.items():
            if not is_finite(tensor):
                head, token, _ = (~tensor.float().isfinite()).nonzero()[0].tolist()
                raise InputError(
                    f"layer {index} has NaN or infinity in its {name} (head {layer.first_head + head}, position "
                    f"{block.layout.start + token}), which {codec.name} cannot code; lossless keeps such values"
                )


def decode_frame(frame: Frame, codec: Codec, device: torch.device, only: Layout | None = None) -> KVCache:
    """`codec` is the one that the frame names. `only` limits the result to its layers and heads."""
    require_backing(frame, codec)
    layout = _decoded_layout(frame, codec)
    _fill(frame, codec, block := KVCache.empty(layout if only is None else layout.shared_with(only), device=device))
    return block


def decode_frame_into(frame: Frame, codec: Codec, target: KVCache) -> None:
    """Sets whatever layers, heads and positions `target` shares with the frame."""
    part, held = frame.layout.shared_with(target.layout), target.layout
    if part.tokens and part.end <= held.end and all(held.positions(i).start <= part.start for i in part.layers):
        require_backing(frame, codec)
        _fill(frame, codec, target.read(part))
    else:
        with torch.inference_mode():
            target.write(decode_frame(frame, codec, target.device, held))


def require_backing(frame: Frame, codec: Codec) -> None:
    """Raises unless its payload could hold what it declares."""
    try:
        least = codec.least_bytes(frame.layout)
    except MismatchError as error:
        raise FormatError(f"it does not fit its own codec: {error}") from None
    if len(frame.payload) < least:
        raise FormatError(
            f"it declares {frame.layout.nbytes:,} bytes, which a payload of {len(frame.payload):,} cannot hold"
        )


def _decoded_layout(frame: Frame, codec: Codec) -> Layout:
    return replace(frame.layout, lossy=codec.lossy or frame.representation.derived)


def _fill(frame: Frame, codec: Codec, block: KVCache) -> None:
    if block.layout.layers:
        with torch.inference_mode():  # the block may have been made under it, on another thread
            codec.decode_into(frame.payload, _decoded_layout(frame, codec), block)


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

"""The representations that a store reads and writes for one model, and how each divides a prefix into entries."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from kvcompress.codecs.base import Codec
from kvcompress.codecs.frame_header import Frame, StoredRepresentation
from kvcompress.codecs.frames import EXACT, decode_frame, representation_of
from kvcompress.codecs.on_device import DeviceCodec
from kvcompress.codecs.raw import RawCodec
from kvcompress.codecs.records import VERSION
from kvcompress.codecs.transform.profile import Profile
from kvcompress.core.errors import DamagedProfileError, FormatError, UnsupportedError, UsageError
from kvcompress.core.layout import LayerLayout, Layout
from kvcompress.core.memory import Value
from kvcompress.core.view import MemoryView
from kvcompress.storage.entries import BARE, UNVERIFIED, VERIFIED, open_entry
from kvcompress.storage.keys import Chain, entry_start, representation_tag

# A chunk's kind is one of these, or else the window of its layers.
FULL, STATE = 0, -1

_MOST_REMEMBERED_CHUNKS = 1024


class Chunk(NamedTuple):
    """What one kind of layer holds for one entry's positions; or, for `STATE`, at their end."""

    end: int
    kind: int

    @property
    def start(self) -> int:
        return self.end if self.kind == STATE else entry_start(self.end)


def kinds_of(shape: Layout) -> list[int]:
    """State comes first: it is the rarest, so it is the best one to look for."""
    layers = shape.layers.values()
    windows = {layer.window or FULL for layer in layers if layer.tensors}
    return [STATE] * any(layer.states for layer in layers) + sorted(windows)


Groups = dict[int, list[tuple[int, ...]]]  # by kind


class Naming:
    """The keys of one representation. A chunk is stored as an entry for each of its groups of layers."""

    def __init__(self, tag: str, groups: Groups, may_be_unmarked: bool) -> None:
        self.tag, self.groups = tag, groups
        self.may_be_unmarked = may_be_unmarked  # writers of format 1 use this tag too
        self._suffixes = {
            kind: [f".{tag}.{'s' if kind == STATE else 'l'}{group[0]}" for group in of_kind]
            for kind, of_kind in groups.items()
        }

    def key(self, chain: Chain, chunk: Chunk) -> str:
        """That of the first group."""
        return chain.stem(chunk.end) + self._suffixes[chunk.kind][0]

    def keys(self, chain: Chain, chunk: Chunk) -> list[str]:
        return list(map(chain.stem(chunk.end).__add__, self._suffixes[chunk.kind]))


class Outline(NamedTuple):
    """All that a lookup needs of `Formats`, as plain data: another process can use it without the profile."""

    kinds: list[int]
    groups: dict[str, Groups]  # by the tag of each accepted representation, best first
    unmarked: list[str]

    @property
    def accepted(self) -> list[Naming]:
        return [Naming(tag, groups, tag in self.unmarked) for tag, groups in self.groups.items()]


class Format(Naming):
    """One representation of one model's caches, as a writer of that format `version` stores it."""

    def __init__(self, codec: Codec, derived: bool, shape: Layout, version: int) -> None:
        self.is_outdated = version < codec.format_version
        self._current, codec = codec, codec.for_format(version)
        if codec.exact_tokens:
            raise UsageError(f"a store cannot use {codec.spec}: prompts share its entries, so no tokens are the last")
        self.codec, self.derived, self.lossy = codec, derived, derived or codec.lossy
        self.representation, self._shape = representation_of(codec, derived), shape
        groups: Groups = {STATE: [(index,) for index, layer in shape.layers.items() if layer.states]}
        for group in codec.layer_groups(shape):
            groups.setdefault(shape.layers[group[0]].window or FULL, []).append(group)
        self._of_state = representation_of(EXACT, derived)
        # An older server never replaces an entry that it cannot read, so newer states must not lie under its keys.
        newest = version if groups[STATE] else codec.format_version
        super().__init__(representation_tag(replace(self.representation, version=newest)), groups, newest == 1)
        self._readers = {older: codec.for_format(older) for older in range(VERSION + 1)}
        self._layers: dict[tuple[bool, tuple[int, ...], int], dict[int, LayerLayout]] = {}
        self._whole: dict[Chunk, list[Layout]] = {}

    def codec_for(self, chunk: Chunk) -> Codec:
        """To write with."""
        return EXACT if chunk.kind == STATE else self.codec

    def codecs_of(self, chunk: Chunk, frames: Sequence[Frame]) -> list[Codec]:
        """For the frames of its opened entries."""
        if chunk.kind == STATE:
            return [EXACT.for_format(frame.representation.version) for frame in frames]
        return [self._readers[frame.representation.version] for frame in frames]

    def layout(self, chunk: Chunk, group: tuple[int, ...], start: int, end: int, lossy: bool = False) -> Layout:
        """The layout of a frame that holds these positions of the chunk."""
        key = chunk.kind == STATE, group, end - start
        if key not in self._layers:
            whole = {index: self._shape.layers[index] for index in group}
            if chunk.kind == STATE:
                self._layers[key] = {index: LayerLayout(states=layer.states) for index, layer in whole.items()}
            else:
                kinds = {layer: replace(layer, tokens=end - start, states=()) for layer in {*whole.values()}}
                self._layers[key] = {index: kinds[layer] for index, layer in whole.items()}
        return Layout(start, end, self._shape.num_layers, self._layers[key], lossy=lossy)

    def open(self, key: str, value: Value, chunk: Chunk, place: int, note: int = UNVERIFIED) -> list[Frame]:
        """The frames of the chunk's group at `place`, once they are known to be exactly what the key promises."""
        if note >= BARE:
            return self.lone_frames([memoryview(value)], [note], chunk, [place])
        frames = open_entry(key, value, is_verified=note == VERIFIED)
        group = self.groups[chunk.kind][place]
        position = chunk.start
        for frame in frames:
            if not (self._of_state if chunk.kind == STATE else self.representation).admits(frame.representation):
                raise UnsupportedError(f"it holds {frame.representation}, which this reader did not ask for")
            start, end = frame.layout.start, frame.layout.end
            if start != position or end > chunk.end or frame.layout != self.layout(chunk, group, start, end):
                raise FormatError("its frames are not those that its key names")
            position = end
        if position != chunk.end or not frames:
            raise FormatError("its frames end too soon")
        return frames

    def lone_frames(
        self, values: Sequence[memoryview], notes: Sequence[int], chunk: Chunk, places: list[int]
    ) -> list[Frame]:
        """`open` for all of a chunk's entries at once, if every note says where the payload is."""
        representation = self._of_state if chunk.kind == STATE else self.representation
        layouts = self._whole.get(chunk) or self._remember(chunk)
        return [
            Frame(representation, layouts[place], value[note - BARE :], len(value))
            for value, note, place in zip(values, notes, places, strict=True)
        ]

    def lone_frame(self, value: Value, layout: Layout, note: int) -> Frame:
        """For a value whose note says where its payload is."""
        representation = self.representation if layout.start < layout.end else self._of_state
        return Frame(representation, layout, memoryview(value)[note - BARE :], len(value))

    def note_for(self, value: Value, frames: Sequence[Frame]) -> int:
        """For an entry that has been opened."""
        first = frames[0]
        if len(frames) == 1 and first.representation == (
            self.representation if first.layout.tokens else self._of_state
        ):
            return BARE + len(value) - len(first.payload)
        return VERIFIED

    def cut(self, frames: Sequence[Frame], end: int) -> list[Frame]:
        """With nothing of the positions from `end` on."""
        return [
            frame if frame.layout.end <= end else self._shortened(frame, end)
            for frame in frames
            if frame.layout.start < end or not frame.layout.tokens
        ]

    def _shortened(self, frame: Frame, end: int) -> Frame:
        codec, representation = self._current, frame.representation
        if representation.version == codec.format_version:
            pieces = codec.shortened(frame.payload, frame.layout, end)
        else:
            block = decode_frame(frame, codec.for_format(representation.version))
            pieces = codec.encode_pieces(block.select(end=end))
        payload = memoryview(b"".join(pieces))
        representation = replace(representation, version=codec.format_version)
        return Frame(representation, frame.layout.select(end=end), payload, len(payload))

    def _remember(self, chunk: Chunk) -> list[Layout]:
        if len(self._whole) >= _MOST_REMEMBERED_CHUNKS:
            self._whole.clear()
        layouts = [self.layout(chunk, group, chunk.start, chunk.end) for group in self.groups[chunk.kind]]
        self._whole[chunk] = layouts
        return layouts


class Formats:
    """`codecs` has one for each tier, or None where the tier's profile cannot be had."""

    def __init__(self, codecs: Sequence[Codec | None], shape: Layout) -> None:
        self.shape, self.kinds, self._codecs = shape, kinds_of(shape), codecs
        named = [codec for codec in codecs if codec is not None]
        distinct = {representation_of(codec, False).stored: codec for codec in (*named, EXACT, RawCodec())}
        self._formats: dict[tuple[StoredRepresentation, bool, int], Format] = {}
        self.by_tag: dict[str, Format] = {}
        for version, derived, (name, codec) in product(range(VERSION, 0, -1), (False, True), distinct.items()):
            found = Format(codec, derived, shape, version)
            self._formats[name, derived, version] = self.by_tag.setdefault(found.tag, found)
        # Best first. With no lossy codec named, nothing lossy or derived is read.
        known = sorted(self.by_tag.values(), key=lambda found: (found.lossy, found.derived))
        takes_loss = any(codec.lossy for codec in named)
        self.accepted = [found for found in known if takes_loss or not found.lossy]
        self.readable = {found.tag: found for found in self.accepted}

    @property
    def complete(self) -> bool:
        return None not in self._codecs

    @property
    def has_kernels(self) -> bool:
        """Whether a GPU can encode for any tier."""
        return any(isinstance(codec, DeviceCodec) for codec in self._codecs)

    @property
    def profile(self) -> Profile | None:
        return next((codec.profile for codec in self._codecs if codec and codec.profile), None)

    def warm_up(self, view: MemoryView, *, encoding: bool = False) -> None:
        """So that the first request for memory like the view's is as quick as later ones."""
        for codec in dict.fromkeys(filter(None, self._codecs)):
            with suppress(DamagedProfileError):  # the catalogue sees that at the next request
                codec.warm_up(view, encoding=encoding)

    def outline(self) -> Outline:
        unmarked = [found.tag for found in self.accepted if found.may_be_unmarked]
        return Outline(self.kinds, {found.tag: found.groups for found in self.accepted}, unmarked)

    def of(self, codec: Codec, derived: bool, version: int = VERSION) -> Format:
        return self._formats[representation_of(codec, False).stored, derived, version]

    def codec_of(self, tier: int) -> Codec | None:
        return self._codecs[tier]

"""What a codec is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from kvcompress.core.errors import FormatError, UnsupportedError

if TYPE_CHECKING:
    import torch

    from kvcompress.codecs.entropy import Buffer
    from kvcompress.codecs.frame_header import Frame
    from kvcompress.codecs.transform.profile import Profile
    from kvcompress.core.cache import KVCache
    from kvcompress.core.layout import Layout
    from kvcompress.core.view import KVView, MemoryView

# Why a frame did not decode, or None if it did.
Status = FormatError | UnsupportedError | None

_LAYERS_PER_GROUP = 8
# Above what Zstandard and our entropy coder reach on zeros.
_GREATEST_RATIO = 2**16


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A codec's options: one field for each `key=value` of its spec, and `preset` for a bare word."""


class Codec(ABC):
    """Turns one block of a cache (a run of tokens of one group of layers) into bytes, and back.

    Framing, checksums, state tensors and the refusal of NaN by lossy codecs are done around it.
    """

    name: ClassVar[str]
    lossy: ClassVar[bool] = False
    needs_profile: ClassVar[bool] = False
    settings_type: ClassVar[type[Settings]] = Settings
    format_version: ClassVar[int] = 1  # of the records that hold its payloads
    longest_frame: ClassVar[int | None] = None  # in tokens

    def __init__(self, settings: Any = None, profile: Profile | None = None) -> None:
        self.settings: Any = settings or self.settings_type()
        self.profile = profile

    @property
    def spec(self) -> str:
        """The spelling that frames carry: every setting written out, so that equal codecs spell alike."""
        items = [f"{key}={value}" for key, value in msgspec.structs.asdict(self.settings).items() if value is not None]
        return f"{self.name}:{','.join(items)}" if items else self.name

    @property
    def exact_tokens(self) -> int:
        """How many of a cache's last tokens are kept out of this codec, and stored exactly."""
        return 0

    def for_format(self, version: int) -> Codec:
        """The codec that decodes its frames of that format version."""
        return self

    def fitted(self, raw_bytes: int, size_with: Callable[[Codec], int]) -> Codec:
        """The codec to write a whole cache with. One that aims at a size tries others here, each at full cost."""
        return self

    def layer_groups(self, layout: Layout) -> list[tuple[int, ...]]:
        """The layers that share frames, among those with per-token tensors. Raises if this cache cannot be coded."""
        indices = [index for index, layer in layout.layers.items() if layer.tensors]
        groups: list[tuple[int, ...]] = []
        for _, neighbours in groupby(indices, lambda index: index // _LAYERS_PER_GROUP):
            by_reach: dict[tuple[int | None, int], list[int]] = {}
            for index in neighbours:
                layer = layout.layers[index]
                by_reach.setdefault((layer.window, layer.tokens), []).append(index)
            groups += map(tuple, by_reach.values())
        return groups

    @abstractmethod
    def encode(self, block: KVCache) -> bytes:
        """Every layer of `block` holds all of its tokens, and there is at least one. Must not change `block`."""

    @abstractmethod
    def decode(self, payload: memoryview, layout: Layout, device: torch.device) -> KVCache:
        """The block that `layout` describes, on `device`. Raises `FormatError` for bytes that it did not write."""

    def least_bytes(self, layout: Layout) -> int:
        """No payload for this block is shorter. One that is, is refused before anything is allocated for it."""
        return layout.nbytes // _GREATEST_RATIO

    def encode_pieces(self, block: KVCache) -> list[Buffer]:
        """`encode`'s bytes before they are joined. They may be views of the block."""
        return [self.encode(block)]

    def decode_into(self, payload: memoryview, layout: Layout, target: KVCache) -> None:
        """Fills `target`, which has the block's positions and dtypes, and some of its layers and heads."""
        target.write(self.decode(payload, layout, target.device))

    def shortened(self, payload: memoryview, layout: Layout, end: int) -> list[Buffer]:
        """The payload of the block's positions before `end`. Override it if encoding again would add to the loss."""
        from kvcompress.core.cache import KVCache

        block = KVCache.empty(layout)
        self.decode_into(payload, layout, block)
        return self.encode_pieces(block.select(end=end))

    def encode_batch(self, view: KVView, chunks: Iterable[Layout]) -> Iterator[list[Buffer]]:
        """`encode_pieces` for each of some selections from the view's layout, in order."""
        from kvcompress.codecs.framewise import encode_each

        return encode_each(self, view, chunks)

    def decode_batch(self, frames: Iterable[Frame], view: MemoryView) -> Iterator[Status]:
        """Sets what the view shares with each frame, on the current stream. One that fails may leave any values."""
        from kvcompress.codecs.framewise import decode_each

        return decode_each(self, frames, view)

    def warm_up(self, view: MemoryView, *, encoding: bool = False) -> None:
        """Does now what the first batch for memory like the view's would have to. It leaves the values as they are."""
        self.prepare(view.layout, view.device, encoding=encoding)

    def prepare(self, part: Layout, device: torch.device, *, encoding: bool = False) -> None:  # noqa: B027
        """Does now what the first decoding of these layers and heads would have to, and if asked the first encoding."""

    def runs_natively(self, device: torch.device) -> bool:
        """Whether its work needs neither the GIL nor torch's threads, so that frames can be coded side by side."""
        return False


class DirectCodec(Codec):
    """A codec that spares copies: it has the two quicker methods, which work on the host wherever the block lies."""

    @abstractmethod
    def encode_pieces(self, block: KVCache) -> list[Buffer]: ...

    @abstractmethod
    def decode_into(self, payload: memoryview, layout: Layout, target: KVCache) -> None: ...

    def encode(self, block: KVCache) -> bytes:
        return b"".join(self.encode_pieces(block))

    def decode(self, payload: memoryview, layout: Layout, device: torch.device) -> KVCache:
        from kvcompress.core.cache import KVCache

        self.decode_into(payload, layout, block := KVCache.empty(layout, device=device))
        return block

    def runs_natively(self, device: torch.device) -> bool:
        return True

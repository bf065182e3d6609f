"""Keys: what a cache is stored under. They name no engine, rank or parallel size. Needs no torch."""

import hashlib
import json
import re
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvcompress.codecs.frame_header import Representation
from kvcompress.core.errors import InputError, MismatchError
from kvcompress.core.layout import LayerLayout, Layout, ModelId
from kvcompress.storage.tier import PINNED

ENTRY_TOKENS = 256
FORK_TOKENS = 32
MARKER = "marker"  # in place of a representation's tag, which always has a dash
FORK_SUFFIX = f".{MARKER}.l{FORK_TOKENS}"

# A medium's placeholders each carry 31 bits of its hash, so fewer than this cannot tell it from another.
FEWEST_PLACEHOLDERS = 4
NO_TOKEN = 2**31

_ENTRY_KEY = re.compile(r"(\w{12})\.(\w{16})\.(\w{40})\.(\d+)\.([\w-]+)\.(l|s)(\d+)")
_PINNED_KEY = re.compile(re.escape(PINNED) + r"(\w{12})\.(layout|shape|profile|newest)\b.*")


def _hash(*fields: object) -> bytes:
    """JSON keeps fields apart: an adapter named X never meets a salt X."""
    return hashlib.sha256(json.dumps(["kvcompress", *fields]).encode()).digest()


def model_tag(digest: str) -> str:
    return _hash("model", digest).hex()[:12]


def tenant_tag(salt: str | None) -> str:
    return _hash("tenant", salt).hex()[:16]


def representation_tag(representation: Representation) -> str:
    name = re.sub("[^a-z0-9]", "_", representation.codec.partition(":")[0].lower())[:24]
    # A server that knows only an older format must not find these entries.
    version = [representation.version] if representation.version > 1 else []
    settings = _hash("codec", representation.codec, representation.profile, *version).hex()[:12]
    return f"{name}-{settings}{'-derived' * representation.derived}"


@dataclass(frozen=True)
class Namespace:
    """Whose caches these are: a model with its cache's shape and dtypes, an adapter, and a tenant's salt.

    Caches of different namespaces never meet.
    """

    model: ModelId
    shape: Layout
    adapter: str | None = None
    salt: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, layout: Layout, *, adapter: str | None = None, salt: str | None = None) -> Self:
        """From the layout of any cache that has all of the model's layers, even if only some heads."""
        if layout.model is None:
            raise InputError("the cache does not say which model it is from, so it cannot be given a key")
        if len(layout.layers) != layout.num_layers:
            raise InputError(f"the cache has only {len(layout.layers)} of its model's {layout.num_layers} layers")
        layers = {
            index: replace(layer, tokens=0, first_head=0, heads=layer.total_heads) if layer.parts else LayerLayout()
            for index, layer in layout.layers.items()
        }
        return cls(layout.model, Layout(0, 0, layout.num_layers, layers, layout.model), adapter, salt)

    def with_owner(self, adapter: str | None, salt: str | None) -> Self:
        """For each request, so the shape is not hashed again."""
        made = type(self)(self.model, self.shape, adapter, salt)
        vars(made)["shape_tag"] = self.shape_tag
        return made

    @cached_property
    def shape_tag(self) -> str:
        layers = [
            [
                index,
                layer.heads,
                layer.window,
                [[tensor.name, tensor.dtype, tensor.width] for tensor in layer.tensors],
                [[state.name, state.dtype, state.shape] for state in layer.states],
            ]
            for index, layer in self.shape.layers.items()
            if layer.parts
        ]
        return _hash("shape", self.model.digest, layers).hex()[:32]

    @cached_property
    def root(self) -> bytes:
        return _hash("namespace", self.shape_tag, self.adapter, self.salt)

    def narrowed_to(self, part: Layout) -> Layout:
        """The shape with only the layers and heads of `part`, which must be this model's in all else."""
        if part.model is not None and part.model.digest != self.model.digest:
            raise MismatchError(f"the cache is from {part.model}, but the namespace is that of {self.model}")
        layers = {}
        for index, layer in part.layers.items():
            whole = self.shape.layers.get(index, LayerLayout())
            if (layer.tensors, layer.total_heads) != (whole.tensors, whole.heads) or layer.states not in (
                (),
                whole.states,
            ):
                raise MismatchError(f"layer {index} of the cache has another shape or dtype than its namespace")
            layers[index] = replace(whole, first_head=layer.first_head, heads=layer.heads)
        return replace(self.shape, layers=layers)

    def require_whole(self, layout: Layout) -> None:
        if difference := self.narrowed_to(layout).shape_difference(self.shape):
            raise MismatchError(f"only a cache with all layers and heads can be stored: {difference}")

    @cached_property
    def shape_key(self) -> str:
        return self.pinned_key("layout", self.shape_tag)

    @cached_property
    def unmarked_key(self) -> str:
        """Where writers of format 1 keep the shape. Their entries have no markers."""
        return self.pinned_key("shape", self.shape_tag)

    def pinned_key(self, *names: object) -> str:
        return ".".join([PINNED + model_tag(self.model.digest), *map(str, names)])


def stand_ins(name: bytes, placeholders: NDArray[np.int64]) -> NDArray[np.int64]:
    """To take the place of a medium's placeholders among the token ids: numbers that no token has."""
    drawn = hashlib.shake_128(name + placeholders.tobytes()).digest(4 * len(placeholders))
    return np.frombuffer(drawn, "<u4").astype(np.int64) | NO_TOKEN


def entry_start(end: int) -> int:
    """Where the entry that ends at `end` begins."""
    return (end - 1) // ENTRY_TOKENS * ENTRY_TOKENS


class Chain:
    """The keys of one token sequence.

    The hash for position `end` is the SHA-256 of the hash for its entry's start and of the tokens since. So it
    stands for the whole prefix, and the short entries that may follow a full one can be worked out from that one.
    """

    def __init__(self, namespace: Namespace, token_ids: NDArray[np.int64]) -> None:
        self.namespace, self.tokens = namespace, len(token_ids)
        self._ids = token_ids.astype("<u4").tobytes()
        self._owner = f"{model_tag(namespace.model.digest)}.{tenant_tag(namespace.salt)}"
        self._stems: dict[int, str] = {}
        self._hashes = {0: namespace.root}
        for end in range(ENTRY_TOKENS, self.tokens + 1, ENTRY_TOKENS):
            self.hash_at(end)

    def hash_at(self, end: int) -> bytes:
        if end not in self._hashes:
            start = entry_start(end)
            self._hashes[end] = hashlib.sha256(self._hashes[start] + self._ids[4 * start : 4 * end]).digest()
        return self._hashes[end]

    def name_at(self, end: int) -> bytes:
        """As much of the hash as a key has."""
        return self.hash_at(end)[:20]

    def grafted(self, end: int, name: bytes) -> Self:
        """With the keys of another prompt in this namespace, for that one position."""
        other = copy(self)
        other._stems = {end: f"{self._owner}.{name.hex()}.{end}"}
        return other

    def key(self, end: int, representation: str, group: str) -> str:
        """`representation` is a tag. `group` is `l` and its first layer, or `s` and the layer whose state it is."""
        return f"{self.stem(end)}.{representation}.{group}"

    def stem(self, end: int) -> str:
        """What all keys for this position begin with."""
        if end not in self._stems:  # a lookup asks for each position in several tiers and representations
            self._stems[end] = f"{self._owner}.{self.name_at(end).hex()}.{end}"
        return self._stems[end]

    def agrees_with(self, other: "Chain", end: int) -> bool:
        return end <= min(self.tokens, other.tokens) and self.hash_at(end) == other.hash_at(end)


class KeyFacts(NamedTuple):
    """What a key says openly, so that entries can be listed and erased without reading them."""

    model: str
    kind: str  # tokens or state for an entry; marker; shape, profile or newest for what is pinned
    tenant: str | None = None
    prefix: str = ""
    end: int = 0
    representation: str = ""
    layer: int = 0


def key_facts(key: str) -> KeyFacts | None:
    """None for a key of a form that this version does not know."""
    if match := _ENTRY_KEY.fullmatch(key):
        model, tenant, prefix, end, representation, kind, layer = match.groups()
        kind = "marker" if representation == MARKER else "state" if kind == "s" else "tokens"
        return KeyFacts(model, kind, tenant, prefix, int(end), representation, int(layer))
    if match := _PINNED_KEY.fullmatch(key):
        return KeyFacts(match[1], "shape" if match[2] == "layout" else match[2])
    return None

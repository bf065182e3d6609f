"""Moves a prefix between a store and a file. Frames are copied, so lossy ones are never encoded twice."""

from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

import torch
from msgspec.structs import replace

from kvcompress.codecs.base import Codec
from kvcompress.codecs.compression import assemble
from kvcompress.codecs.container import Container, write_container
from kvcompress.codecs.frame_header import Frame, pack_frame
from kvcompress.codecs.frames import FrameDecoder
from kvcompress.codecs.registry import DEFAULT_CODEC, codec_for, parse_spec
from kvcompress.codecs.transform.profile_home import ProfileLike
from kvcompress.core.cache import CacheSource
from kvcompress.core.dtypes import dtype_name, torch_dtype
from kvcompress.core.errors import InputError, StoreError, UsageError
from kvcompress.core.files import PathLike
from kvcompress.core.progress import Watched, track_bytes
from kvcompress.dumps.io import DumpWriter
from kvcompress.storage.catalogue import Catalogue
from kvcompress.storage.entries import UNVERIFIED, Packed, entry_of
from kvcompress.storage.formats import FULL, STATE, Chunk, Format, Formats
from kvcompress.storage.guard import GuardedTier
from kvcompress.storage.index.search import Search
from kvcompress.storage.keys import ENTRY_TOKENS, Chain, Namespace, entry_start
from kvcompress.storage.load.loader import Sink
from kvcompress.storage.load.sinks import CacheSink, FrameSink, WatchedSink, layout_of
from kvcompress.storage.maintenance import Selection, open_inventory
from kvcompress.storage.registry import open_url
from kvcompress.storage.save.writer import Writer
from kvcompress.storage.stats import TierStats
from kvcompress.storage.store import Hit, Store

_BATCH_BYTES = 2**26


def export_frames(store: Store, namespace: Namespace, ids: torch.Tensor, file: BinaryIO) -> int:
    """Writes the longest stored prefix as a `.kvc` file, and returns its length. On a miss it writes nothing."""
    sink = FrameSink()
    plan, lossy, _ = _read_watched(store, sink, namespace, ids)
    if plan.tokens:
        chunks = sink.chunks(plan)
        formats = [fetched.format for fetched in chunks]
        lossiest = max(formats, key=lambda found: (found.codec.lossy, found.derived))
        cut = [frame for fetched in chunks for frame in fetched.format.cut(fetched.frames, plan.tokens)]
        versions = [found.codec.format_version for found in formats]
        versions += [frame.representation.version for frame in cut if frame.layout.tokens]
        representation = replace(lossiest.representation, version=max(versions))
        frames = (pack_frame(frame.representation, frame.layout, frame.payload) for frame in cut)
        layout = layout_of(namespace.shape, plan.tokens, lossy)
        write_container(file, layout, ids[: plan.tokens].numpy(), representation, frames)
    return plan.tokens


def export_dump(store: Store, namespace: Namespace, ids: torch.Tensor, file: BinaryIO) -> int:
    """The same as a dump."""
    sink = CacheSink(namespace.shape, torch.device("cpu"))
    cache = sink.result(ids, _read_watched(store, sink, namespace, ids).lossy)
    if cache.tokens:
        DumpWriter(file, cache.layout, cache.token_ids).write(cache)
    return cache.tokens


def _read_watched(store: Store, sink: Sink, namespace: Namespace, ids: torch.Tensor) -> Hit:
    plan = store.plan(namespace, ids, wait=True)
    with track_bytes("Reading", layout_of(namespace.shape, plan.tokens).nbytes) as advance:
        return store.read_into(WatchedSink(sink, advance), namespace, ids, plan=plan)


def namespace_named(url: PathLike, model: str, dtype: str | None, salt: str | None) -> Namespace:
    """The namespace of a model that a tier knows by name or digest, found without loading the model."""
    with open_inventory(url) as inventory:
        inventory.select(Selection(model))  # names the models that it has, if this is not one
        found = [
            Namespace(facts.model, replace(facts.shape.unpack(), model=facts.model), salt=salt)
            for facts in inventory.shapes_of(model)
        ]
    by_dtype = [(next(t.dtype for layer in n.shape.layers.values() for t in layer.tensors), n) for n in found]
    fitting = [namespace for name, namespace in by_dtype if dtype is None or name == dtype_name(torch_dtype(dtype))]
    if len(fitting) != 1:
        held = ", ".join(f"{namespace.model} in {name}" for name, namespace in by_dtype) or "nothing"
        raise StoreError(f"for {model} the store holds {held}; choose one with --model-id and --cache-dtype")
    return fitting[0]


def put_file(
    url: PathLike,
    source: Container | CacheSource,
    codec: str | None,
    profile: ProfileLike | None,
    salt: str | None,
    timeout: float,
) -> tuple[int, str]:
    """Returns how many of the file's tokens the tier now gives back, and the codec that a reader must name."""
    namespace, opened = Namespace.of(source.layout, salt=salt), open_url(url, timeout)
    if not opened.tier.persistent:
        raise UsageError(f"store {opened.name} lasts only as long as its processes, so nothing is put there")
    spec, decoder = opened.codec or codec, FrameDecoder(profile)
    if isinstance(source, Container) and source.layout.lossy:
        with source.naming("its header"):
            own = decoder.codec(source.representation)
        if own.lossy:
            if spec and codec_for(source.layout, spec, own.profile).spec != own.spec:
                raise UsageError(f"{source.name} is lossy, and can be stored only with its own codec, {own.spec}")
            return _import_frames(
                GuardedTier(opened.tier, opened.name, opened.timeout), source, namespace, own
            ), own.spec
    spec = spec or DEFAULT_CODEC
    if source.layout.lossy and not parse_spec(spec).codec_type.lossy:
        raise UsageError("the cache has been through a lossy codec, so only a store that names one would give it back")
    cache = assemble(source, decoder, "cpu") if isinstance(source, Container) else source
    with Store(url, spec, profile=profile, timeout=timeout, queue_size=4 * _BATCH_BYTES) as store:
        ids = torch.zeros(0, dtype=torch.int64) if cache.token_ids is None else cache.token_ids
        _read_watched(store, FrameSink(), namespace, ids)  # removes damaged entries, so that they are written again
        with track_bytes("Storing", cache.layout.nbytes) as advance:
            store.put(Watched(cache, advance), namespace, copy=False)
            store.flush()
        require_no_errors(store.stats().tiers[0])
        if store.stats().failed_writes:
            raise StoreError("the cache could not be stored")
        return store.lookup(namespace, ids), spec


def _import_frames(tier: GuardedTier, container: Container, namespace: Namespace, codec: Codec) -> int:
    if container.token_ids is None or container.layout.start:
        raise InputError(f"{container.name} lacks the token ids from position 0 on, which its keys are made from")
    namespace.require_whole(container.layout)
    derived, version = container.representation.derived, container.representation.version
    for frame in container.frames():  # all are checked before any is stored
        plain = replace(frame.representation, derived=False)
        coded_alike = not frame.layout.tokens or container.representation.admits(plain)
        if not coded_alike or (frame.layout.tokens and entry_start(frame.layout.end) > frame.layout.start):
            raise InputError(f"{container.name} mixes codecs or has frames across multiples of {ENTRY_TOKENS} tokens")
        if any(layer.heads != layer.total_heads for layer in frame.layout.layers.values()):
            raise InputError(f"{container.name} has frames of only some heads, which a store does not hold")
        version = max(version, frame.representation.version)

    formats = Formats([codec], namespace.shape)
    chain, chosen = Chain(namespace, container.token_ids), formats.of(codec, derived, version)
    writer = Writer(tier, Catalogue([tier], [None], codec.spec, codec.profile))
    try:
        with track_bytes("Storing", container.layout.nbytes) as advance:
            for batch in _batches(container, chain, chosen):
                writer.add(formats, chain, batch, [chosen])
                advance(sum(packed.raw_bytes for packed in batch.values()))
        require_no_errors(tier.stats())
        return Search([tier], formats, chain).longest(chain.tokens).tokens
    finally:
        tier.close()


def require_no_errors(stats: TierStats) -> None:
    """A store only logs its faults, but a command that was asked to move a file must fail."""
    if stats.errors > stats.damaged:
        raise StoreError(f"store {stats.name} failed, so the transfer is not complete")


def _batches(container: Container, chain: Chain, chosen: Format) -> Iterator[dict[Chunk, Packed]]:
    begun: dict[tuple[Chunk, int], list[Frame]] = defaultdict(list)
    whole: dict[Chunk, Packed] = {}
    for frame in container.frames():
        layout, group = frame.layout, tuple(frame.layout.layers)
        kind = (layout.layers[group[0]].window or FULL) if layout.tokens else STATE
        chunk = Chunk(min(entry_start(layout.end) + ENTRY_TOKENS, chain.tokens), kind)
        frames = begun[chunk, group[0]]
        frames.append(frame)
        if layout.end < chunk.end or begun.pop((chunk, group[0]))[0].layout.start != chunk.start:
            continue  # unfinished, or a window's first entry that lacks its beginning
        key = chain.key(chunk.end, chosen.tag, f"{'s' if kind == STATE else 'l'}{group[0]}")
        values, notes, raw_bytes = whole.get(chunk, Packed({}, [], 0))
        values[key] = entry_of(key, frames)
        whole[chunk] = Packed(values, [*notes, UNVERIFIED], raw_bytes + sum(f.layout.nbytes for f in frames))
        complete = all(len(packed.values) == len(chosen.groups[at.kind]) for at, packed in whole.items())
        if complete and sum(packed.size for packed in whole.values()) >= _BATCH_BYTES:
            yield whole
            whole = {}
    if whole:
        yield whole

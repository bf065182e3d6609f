"""Tensor and pipeline parallelism as slicing and joining."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kvcompress.core.cache import CacheSource, KVCache, require_cache, token_ids_in
from kvcompress.core.errors import InputError, MismatchError, UsageError
from kvcompress.core.layout import LayerLayout, Layout, span
from kvcompress.core.tensors import bytes_of


def shard_layout(layout: Layout, rank: int = 0, ranks: int = 1, stage: int = 0, stages: int = 1) -> Layout:
    """What tensor-parallel `rank` of pipeline `stage` holds. With more ranks than heads, neighbours share a head.

    State is not divided: every rank gets all of it.
    """
    if not (0 <= rank < ranks and 0 <= stage < stages <= max(len(layout.layers), 1)):
        raise UsageError(
            f"there is no rank {rank} of {ranks} in stage {stage} of {stages}, with {len(layout.layers)} layers"
        )
    indices, layers = list(layout.layers), {}
    for index in indices[stage * len(indices) // stages : (stage + 1) * len(indices) // stages]:
        layer = layout.layers[index]
        if layer.heads != layer.total_heads:
            raise InputError(f"layer {index} holds only {layer.describe()}; join the shards first")
        if layer.heads % ranks and ranks % layer.heads:
            raise MismatchError(f"layer {index}'s {layer.heads} heads cannot be divided among {ranks} ranks")
        heads = max(layer.heads // ranks, min(layer.heads, 1))
        layers[index] = replace(layer, first_head=rank * layer.heads // ranks, heads=heads)
    return replace(layout, layers=layers)


def shard(cache: KVCache, rank: int = 0, ranks: int = 1, *, stage: int = 0, stages: int = 1) -> KVCache:
    """A view of one rank's part of a whole cache."""
    require_cache(cache)
    return cache.read(shard_layout(cache.layout, rank, ranks, stage, stages))


def join(shards: Sequence[KVCache]) -> KVCache:
    """The whole cache from its shards, in any order. Heads that several hold must be equal in all of them."""
    for part in shards:
        require_cache(part)
    joined = JoinedShards({f"shard {number}": part for number, part in enumerate(shards)})
    return joined.read(joined.layout)


def whole_layout(layout: Layout) -> Layout:
    layers = {index: replace(layer, first_head=0, heads=layer.total_heads) for index, layer in layout.layers.items()}
    return replace(layout, layers=layers)


def narrowed(layout: Layout, shape: Layout) -> Layout:
    """`layout` with only the heads of a rank's `shape`. One that does not fit is left whole, to be refused later."""
    if whole_layout(layout).shape_difference(whole_layout(shape)) or missing_parts([layout]):
        return layout
    return replace(layout, layers=layout.layers | layout.shared_with(shape).layers)


def missing_parts(layouts: Sequence[Layout]) -> str | None:
    """What shards of one cache lack between them, in words."""
    lacking: dict[str, list[int]] = {}
    for index in range(layouts[0].num_layers):
        layers = [layout.layers[index] for layout in layouts if index in layout.layers]
        heads = set(range(layers[0].total_heads if layers else 0)).difference(*(layer.head_range for layer in layers))
        if heads or not layers:
            lacking.setdefault(f"heads {span(sorted(heads))} of " if heads else "", []).append(index)
    return "; ".join(f"{heads}layers {span(indices)}" for heads, indices in lacking.items()) or None


def origin_of(source: CacheSource) -> tuple[object, ...]:
    """Equal for shards of one cache."""
    layout, ids = source.layout, source.token_ids
    return layout.model and layout.model.digest, layout.start, layout.end, None if ids is None else bytes(bytes_of(ids))


class JoinedShards:
    """Shards, by name, as one `CacheSource`."""

    def __init__(self, shards: Mapping[str, CacheSource]) -> None:
        if not shards:
            raise UsageError("there are no shards to join")
        self._shards = shards
        self._check_origins()
        layouts = [source.layout for source in shards.values()]
        layers: dict[int, LayerLayout] = {}
        for name, source in shards.items():
            for index, layer in whole_layout(source.layout).layers.items():
                if layers.setdefault(index, layer) != layer or source.layout.num_layers != layouts[0].num_layers:
                    raise MismatchError(f"{name} differs from the other shards in layer {index}'s shape or dtype")
        self._check_doubles()
        if missing := missing_parts(layouts):
            raise InputError(f"a shard is missing: none of {', '.join(shards)} holds {missing}")
        self.token_ids = next(iter(shards.values())).token_ids
        lossy = any(layout.lossy for layout in layouts)
        self.layout = replace(layouts[0], layers=dict(sorted(layers.items())), lossy=lossy)

    def _check_origins(self) -> None:
        origins = {name: origin_of(source) for name, source in self._shards.items()}
        usual = Counter(origins.values()).most_common(1)[0][0]
        reference = next(name for name, origin in origins.items() if origin == usual)
        for name, origin in origins.items():
            if origin != usual:
                raise MismatchError(
                    f"{name} is from another {'prompt' if origin[0] == usual[0] else 'model'} than {reference}"
                )

    def _check_doubles(self) -> None:
        """Replicas come in equal numbers, so a part that is held more often than another was given twice."""
        stages: dict[object, dict[object, list[str]]] = {}
        for name, source in self._shards.items():
            heads = tuple(layer.head_range for layer in source.layout.layers.values())
            stages.setdefault(tuple(source.layout.layers), {}).setdefault(heads, []).append(name)
        for holders in stages.values():
            fewest, most = min(holders.values(), key=len), max(holders.values(), key=len)
            if len(most) > len(fewest):
                raise InputError(
                    f"a shard is doubled, or a replica is missing: {' and '.join(most)} hold the same heads"
                )

    def read(self, part: Layout) -> KVCache:
        whole = KVCache.empty(part, token_ids_in(self, part))
        written: list[tuple[str, Layout]] = []
        for name, source in self._shards.items():
            if not (shared := part.shared_with(source.layout)).layers:
                continue
            block = source.read(shared).to_device("cpu")
            for earlier, layout in written:
                twice = shared.shared_with(layout)
                if any(
                    bytes_of(a) != bytes_of(b)
                    for a, b in zip(whole.read(twice).parts(), block.read(twice).parts(), strict=True)
                ):
                    raise MismatchError(f"{earlier} and {name} hold the same heads with different values")
            whole.write(block)
            written.append((name, shared))
        return whole

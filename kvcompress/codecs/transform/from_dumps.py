"""Calibration from caches alone. With no model there are no gradients, and no measure of quality."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from msgspec.structs import replace

from kvcompress.codecs.transform.fitting import HeldBack, fit_profile
from kvcompress.codecs.transform.groups import plan_groups
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import keep_profile, require_writable_home, without_state
from kvcompress.codecs.transform.profile_info import Calibration
from kvcompress.codecs.transform.rows import SINK_TOKENS, Ropes
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.core.cache import CacheSource, KVCache
from kvcompress.core.errors import InputError, MismatchError
from kvcompress.core.layout import Layout, Rope
from kvcompress.core.progress import log, track
from kvcompress.core.rope import unrotate
from kvcompress.core.shards import missing_parts

_PIECE_TOKENS, _FEWEST_TOKENS = 512, 64
_MOST_HELD_BACK = 8
# Fewer tokens for each channel of a group give components that fit only those tokens.
_TOKENS_PER_CHANNEL = 8
# The profile may take this many tokens' worth of 16-bit cache: about a quarter of a small model's weights.
_BUDGET_TOKENS = 3000


def calibrate_from(
    caches: Mapping[str, CacheSource] | Sequence[CacheSource],
    *,
    ropes: Sequence[Rope] = (),
    group_layers: int | None = None,
    kvtc: bool = False,
) -> Profile:
    """Makes a profile from whole caches of one model, and keeps it. It has `ratio=` and `step=`, but no presets.

    Of `ropes`, each tensor gets the one that suits its values, or none.
    """
    named = dict(caches) if isinstance(caches, Mapping) else {f"cache {n}": cache for n, cache in enumerate(caches)}
    shape = _common_shape(named)
    pieces = [(source, part) for source in named.values() for part in _pieces(source.layout)]
    if len(pieces) < 2:
        raise InputError(f"calibration needs at least {2 * _FEWEST_TOKENS} tokens of cache, in one or two dumps")
    require_writable_home(kvtc)
    held = set(range(len(pieces) - 1, 0, -max(len(pieces) // _MOST_HELD_BACK, 8))[:_MOST_HELD_BACK])
    tokens = sum(part.tokens for number, (_, part) in enumerate(pieces) if number not in held)

    row = sum(layer.row_width for layer in shape.layers.values())
    groups = plan_groups(shape, 2 * row * _BUDGET_TOKENS, group_layers, kvtc, tokens // _TOKENS_PER_CHANNEL)
    if tokens < (wanted := _TOKENS_PER_CHANNEL * max(sum(shape.layers[i].row_width for i in g) for g in groups)):
        log.warning("The dumps give %d tokens to learn from; %d or more would make caches smaller.", tokens, wanted)
    longest, part = max(pieces, key=lambda piece: piece[1].tokens)
    statistics, held_back = Statistics(shape, groups, _suited(longest.read(part), ropes)), []
    if ropes and not statistics.ropes:
        log.warning("The config's RoPE does not suit these keys, so it is not undone. Is it the right model?")
    for number, (source, part) in enumerate(track(pieces, "Reading dumps (stage 1 of 3)", len(pieces))):
        if number in held:
            held_back.append(HeldBack(source.read(part), None))
        else:
            statistics.add(source.read(part))
    profile = fit_profile(statistics, Calibration(False, "dumps", len(named), tokens, False, kvtc), held_back)
    log.info("Kept profile %s as %s", profile.id, keep_profile(profile))
    return profile


def _common_shape(caches: Mapping[str, CacheSource]) -> Layout:
    if not caches:
        raise InputError("calibration needs at least one dump")
    first_name, first = next((name, source.layout) for name, source in caches.items())
    models = {source.layout.model.digest: source.layout.model for source in caches.values() if source.layout.model}
    if len(models) > 1:
        raise MismatchError(f"the dumps are from several models: {', '.join(map(str, models.values()))}")
    for name, source in caches.items():
        if missing := missing_parts([source.layout]):
            raise InputError(f"{name} is one shard, and calibration needs the others too: {missing} are missing")
        if difference := source.layout.shape_difference(first):
            raise MismatchError(f"{name} has another shape than {first_name}: {difference}")
    layers = {index: replace(layer, tokens=0) for index, layer in without_state(first).layers.items()}
    return Layout(0, 0, first.num_layers, layers, next(iter(models.values()), None))


def _pieces(layout: Layout) -> Iterator[Layout]:
    count = max(-(-layout.tokens // _PIECE_TOKENS), 2) if layout.tokens >= 2 * _FEWEST_TOKENS else 1
    for number in range(count if layout.tokens >= _FEWEST_TOKENS else 0):
        start, end = (layout.start + place * layout.tokens // count for place in (number, number + 1))
        yield without_state(layout.select(start=start, end=end))


def _suited(cache: KVCache, candidates: Sequence[Rope]) -> Ropes:
    """Keys have a strong mean, which a rotation hides: the right inverse brings back most of it."""
    ropes: dict[int, dict[str, Rope]] = {}
    for index, layer in cache.layers.items():
        positions = cache.layout.positions(index)
        skipped = max(SINK_TOKENS - positions.start, 0)
        for name, tensor in layer.tensors.items():
            values = tensor[:, skipped:].float()
            fitting = [rope for rope in candidates if rope.end <= values.shape[2]]
            means = [values.mean(1), *(unrotate(values, rope, positions.start + skipped).mean(1) for rope in fitting)]
            if best := int(torch.stack([mean.norm() for mean in means]).nan_to_num().argmax()):
                ropes.setdefault(index, {})[name] = fitting[best - 1]
    return ropes

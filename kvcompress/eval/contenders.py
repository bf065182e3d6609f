"""What is compared: codecs, eviction or joined documents, alone or with a codec, and ideas with no byte format yet."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from math import ceil
from time import perf_counter
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from kvcompress.codecs.base import Codec
from kvcompress.codecs.compression import assemble, compress
from kvcompress.codecs.container import Container
from kvcompress.codecs.frames import FrameDecoder
from kvcompress.codecs.own_code import load_object, running, split_reference
from kvcompress.codecs.registry import CodecSpec, parse_settings, parse_spec, source_of
from kvcompress.codecs.transform.profile import Profile
from kvcompress.connectors.transformers.joining_settings import Joining
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import InputError, UnsupportedError, UsageError, prefixed
from kvcompress.core.view import empty_view
from kvcompress.eval.eviction.masks import Charge, Evicted, Keep, Packing, dropped_bytes, pack_keep
from kvcompress.eval.eviction.methods import EVICTIONS, Eviction, Model
from kvcompress.eval.ideas import Idea, Trial, idea_with_options
from kvcompress.eval.specs import Stage, expand

Method = Codec | Eviction | Idea | Joining
# Times the reading of stored bytes.
Transfer = Callable[[bytes], float]


class Named(NamedTuple):
    label: str
    entrant: "Entrant"


# A spec, a codec, or an idea's function.
Entrant = str | Codec | Callable[..., Any] | Named
Entrants = Entrant | Sequence[Entrant] | Mapping[str, Entrant]


class Cost(Struct, array_like=True):
    stored_bytes: int
    encode_seconds: float = 0.0
    transfer_seconds: float = 0.0
    decode_seconds: float = 0.0
    dropped_bytes: int = 0  # of the uncompressed cache, which decoding would need no memory for


class Contender(NamedTuple):
    """`fingerprint` changes whenever the results could."""

    name: str  # as the user spelled it
    family: str  # the curve that it lies on
    stages: tuple[Method, ...]  # one, or eviction or joining and then a codec
    fingerprint: str
    model: Model = None

    @property
    def settings(self) -> str:
        """As it runs."""
        return "+".join(stage.spec for stage in self.stages)

    @property
    def profile(self) -> Profile | None:
        return self.stages[-1].profile if isinstance(self.stages[-1], Codec) else None

    @property
    def is_estimated(self) -> bool:
        return isinstance(self.stages[-1], Idea)

    @property
    def evicts(self) -> bool:
        """An idea alone may too, which shows only in its costs."""
        return not self.joins and (len(self.stages) > 1 or isinstance(self.stages[0], Eviction))

    @property
    def joins(self) -> bool:
        """Its cache is put together from the context's documents, anew for each question."""
        return isinstance(self.stages[0], Joining)

    def round_trip(
        self, cache: KVCache, device: torch.device, transfer: Transfer = lambda _: 0.0, since: int = 0
    ) -> tuple[KVCache, Cost]:
        """The cache as it comes back from storage. Choosing tokens, and an idea's whole time, count as encoding.

        Positions before `since` have made the trip already, and the sizes are what this one adds. A codec leaves them
        as they are. Eviction chooses again among all that are left, and stores those afresh.
        """
        first = self.stages[0]
        if isinstance(first, Codec):
            restored, cost = self._code(first, cache.select(start=since) if since else cache, device, transfer)
            return _with_new_positions(cache, restored, since), cost
        if isinstance(first, Joining):
            raise UsageError(f"{self.name} needs questions about passages, which only `eval --task qa` has")
        started = perf_counter()
        if isinstance(first, Eviction):
            trial = Trial(cache, None, first.choose(cache, self.model))
        else:
            trial = first.attempt(cache, self.model)
        seconds = seconds_since(started, device)
        if trial.bits is not None and len(self.stages) > 1:
            raise InputError(f"{first.spec} comes before a codec, so it must return only a dict of keep-masks")
        if trial.keep is None:
            size = max(ceil((trial.bits or 0) / 8 * (1 - since / max(cache.tokens, 1))), 1)
            return _with_new_positions(cache, trial.restored.to_device(device), since), Cost(size, seconds)
        if isinstance(first, Idea):
            _require_masking(self.name, self.model)
        evicted, cost = self._store_kept(trial, trial.keep, device, transfer)
        cost.encode_seconds += seconds
        if since and isinstance(cache, Evicted):
            cost.stored_bytes -= cache.charged.stored_bytes
            cost.dropped_bytes -= cache.charged.dropped_bytes
        return evicted, cost

    def _store_kept(self, trial: Trial, keep: Keep, device: torch.device, transfer: Transfer) -> tuple[KVCache, Cost]:
        cache, codec, mask = trial.restored, self.stages[-1], pack_keep(keep)
        dropped = dropped_bytes(cache, keep)
        if isinstance(codec, Codec):
            packing = Packing(cache, keep, codec.profile)
            packed, cost = self._code(codec, packing.pack(), device, transfer)
            cache = packing.unpack(packed)
        elif trial.bits is None:  # the kept values as they are
            cost = Cost(cache.nbytes - dropped)
            cost.transfer_seconds = transfer(bytes(cost.stored_bytes) + mask)
        else:
            cost = Cost(ceil(trial.bits / 8))
        cost.stored_bytes += len(mask)
        cost.dropped_bytes = dropped
        return Evicted(cache.to_device(device), keep, Charge(cost.stored_bytes, dropped)), cost

    def _code(self, codec: Codec, cache: KVCache, device: torch.device, transfer: Transfer) -> tuple[KVCache, Cost]:
        with nullcontext() if type(codec).__module__.startswith("kvcompress.") else running(self.name):
            # Or the first codec with a profile would pay for all.
            codec.warm_up(empty_view(cache.layout, cache.device), encoding=True)
            codec.warm_up(empty_view(cache.layout, device))
            started = perf_counter()
            data = compress(cache, codec)
            cost = Cost(len(data), seconds_since(started, device))
            cost.transfer_seconds, started = transfer(data), perf_counter()
            restored = assemble(Container.of_bytes(data, self.name), FrameDecoder(codec.profile, codec), device)
        cost.decode_seconds = seconds_since(started, device)
        return restored, cost


def listed(entrants: Entrants) -> list[Entrant]:
    if isinstance(entrants, Mapping):
        return [Named(str(label), entrant) for label, entrant in entrants.items()]
    if isinstance(entrants, str | Codec | Named) or callable(entrants):
        return [entrants]
    return list(entrants)


def need_profile(entrants: Entrants) -> bool:
    """Also checks every one of them."""
    stages = [stage for recipe in _recipes(entrants) for stage in recipe.stages]
    return any(isinstance(stage, CodecSpec) and stage.codec_type.needs_profile for stage in stages)


def check_model(entrants: Entrants, model: Model) -> None:
    """Raises unless all can run with this Transformers model, or with None."""
    for name, _, stages, _ in _recipes(entrants):
        if model is None and isinstance(stages[0], Idea) and stages[0].takes_model:
            raise UnsupportedError(f"{name} takes the model, which only `eval` with Transformers as its engine has")
        if isinstance(stages[0], Joining):
            if model is None:
                raise UnsupportedError(f"{name} joins caches, which only `eval` with Transformers as its engine can")
        elif len(stages) > 1 or isinstance(stages[0], Eviction):
            _require_masking(name, model)


def contenders_for(entrants: Entrants, profile: Profile | None, model: Model = None) -> list[Contender]:
    """Each once, in the order given, with lists and ranges written out."""
    check_model(entrants, model)
    found: dict[str, Contender] = {}
    for name, family, stages, source in _recipes(entrants):
        contender = Contender(name, family, tuple(_built(name, stage, profile) for stage in stages), "", model)
        identity = f"{contender.settings} {contender.profile.id if contender.profile else ''} {source}"
        if name in found and found[name].fingerprint != identity:
            name = f"{name} #{len(found) + 1}"
        found[name] = contender._replace(name=name, fingerprint=identity)
    return list(found.values())


def seconds_since(started: float, device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return perf_counter() - started


def _with_new_positions(cache: KVCache, restored: KVCache, since: int) -> KVCache:
    if not since:
        return restored
    whole = cache.copy(restored.device)
    whole.write(restored.select(start=since))
    return whole


def _require_masking(name: str, model: Model) -> None:
    if model is None:
        raise UnsupportedError(
            f"{name} drops tokens, which only `eval` with Transformers as its engine can hide from each head"
        )
    from kvcompress.eval.eviction.attention import require_maskable

    with prefixed(f"{name}: ", UnsupportedError):
        require_maskable(model)


class _Recipe(NamedTuple):
    """A contender whose codec may still lack its profile."""

    name: str
    family: str
    stages: tuple[Method | CodecSpec, ...]
    source: str  # changes with the user's code


def _recipes(entrants: Entrants) -> Iterator[_Recipe]:
    seen = []
    for given in listed(entrants):
        if given in seen:
            continue
        seen.append(given)
        label, entrant = given if isinstance(given, Named) else (None, given)
        if not isinstance(entrant, str):
            yield _recipe_of_object(entrant, label)
            continue
        for point in expand(entrant, label):
            stages, sources = zip(*map(_resolve, point.stages), strict=True)
            is_pair = len(stages) == 2 and isinstance(stages[1], CodecSpec) and not isinstance(stages[0], CodecSpec)
            if len(stages) > 1 and not is_pair:
                raise UsageError(f"codec {entrant!r}: + joins eviction and then one codec, as in snapkv:keep=0.5+kivi")
            yield _Recipe(point.name, point.family, stages, "".join(sources))


def _recipe_of_object(entrant: object, label: str | None) -> _Recipe:
    method: Method
    if isinstance(entrant, type) and issubclass(entrant, Codec):
        with running(entrant.__name__):
            entrant = entrant()
    if isinstance(entrant, Codec):
        method, family = entrant, entrant.name
    elif callable(entrant):
        function = entrant.func if isinstance(entrant, partial) else entrant
        family = getattr(function, "__name__", type(function).__name__)
        options = entrant.keywords.items() if isinstance(entrant, partial) else ()
        numbers = tuple((key, str(value)) for key, value in options if isinstance(value, int | float | str))
        method = Idea(str(Stage(family, numbers)), entrant)
    else:
        raise UsageError(f"a codec is a spec such as 'kivi:bits=2', a Codec or a function, not {entrant!r}")
    # Nothing shows whether an object of the caller's has changed.
    return _Recipe(label or method.spec, label or family, (method,), secrets.token_hex(8))


def _resolve(stage: Stage) -> tuple[Method | CodecSpec, str]:
    """With a hash of its code, if that is the user's."""
    if stage.head in EVICTIONS:
        return parse_settings(str(stage), stage.items, EVICTIONS[stage.head]), ""
    if stage.head == "documents":
        return parse_settings(str(stage), stage.items, Joining), ""
    if not (reference := split_reference(stage.head)):
        try:
            spec = parse_spec(str(stage))
        except UsageError as error:
            if not str(error).startswith("unknown codec"):
                raise
            raise UsageError(f"{error}. Eviction is {', '.join(EVICTIONS)}") from None
        return spec, source_of(spec.codec_type)
    file, name, _ = reference
    found, digest = load_object(file, name)
    if not callable(found) or (isinstance(found, type) and not issubclass(found, Codec)):
        raise UsageError(f"{file} has no function or Codec subclass named {name!r}")
    if isinstance(found, type) and issubclass(found, Codec):
        return CodecSpec(found, parse_settings(str(stage), stage.items, found.settings_type)), f"{digest}{name}"
    return idea_with_options(found, stage), digest


def _built(name: str, stage: Method | CodecSpec, profile: Profile | None) -> Method:
    if not isinstance(stage, CodecSpec):
        return stage
    with running(name):
        codec = stage.codec_type(stage.settings, profile if stage.codec_type.needs_profile else None)
        _ = codec.spec  # which fails here if the class has no name
    return codec

"""Generation on top of restored caches: from files, or from a store that also gets what is new."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import torch
from transformers import Cache, StaticCache
from transformers.generation.streamers import BaseStreamer

from kvcompress.connectors.transformers.caches import (
    LOSSY_MARK,
    keeping_cache,
    read_layers,
    resume_sliding,
    to_transformers,
)
from kvcompress.connectors.transformers.extraction import prefill
from kvcompress.connectors.transformers.forward import Model, cache_argument, check_prompt, evaluating, is_reusable
from kvcompress.connectors.transformers.images import Images
from kvcompress.connectors.transformers.injection import usable_prefix
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.connectors.transformers.request import Inputs, Request, obstacles, with_inputs
from kvcompress.connectors.transformers.save_points import likely_forks, save_points
from kvcompress.connectors.transformers.stored import ModelStore, with_dtype
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import InputError, UnsupportedError, UsageError
from kvcompress.core.layout import Layout, is_narrower
from kvcompress.core.progress import log
from kvcompress.core.tensors import rounded_to
from kvcompress.storage.keys import ENTRY_TOKENS, FORK_TOKENS
from kvcompress.storage.store import Store

Caches = KVCache | Sequence[KVCache | None] | None


class Generation(NamedTuple):
    output: Any  # what `model.generate` returned
    restored_tokens: list[int]  # for each prompt
    misses: list[str | None]  # for each prompt, why the store gave no more: a key of `MISS_REASONS`


class _Row(NamedTuple):
    """One prompt, computed up to its last token."""

    layout: Layout
    restored: int
    saveable: bool
    rounded: bool  # more than the model's own dtypes would
    keys: torch.Tensor  # the ids that it is stored under
    miss: str | None


def generate(
    model: Model,
    input_ids: Inputs | None = None,
    cache: Caches = None,
    *,
    store: Store | None = None,
    salt: str | None = None,
    cache_dtype: torch.dtype | None = None,
    save_every: int | None = None,
    **options: Any,
) -> Any:
    """`model.generate`, computing only the tokens that are not in `cache` or in `store`.

    It takes ids, or what `apply_chat_template` or a processor returns. `options` and the result are those of
    `model.generate`; a batch is padded on the left. `cache` is one for all prompts, or one for each. The store gets
    each prompt and its reply, under the tenant's `salt`; windows and recurrent state also every `save_every` tokens.
    With `cache_dtype`, a prompt's cache is rounded to it before decoding, so that a miss gives what a later hit will.
    """
    if not isinstance(store, Store | None):
        raise UsageError(f"store must be an open Store, as from Store(URL), not a {type(store).__name__}")
    return generate_counting(model, input_ids, cache, store, salt, cache_dtype, options, save_every).output


@torch.no_grad()
def generate_counting(
    model: Model,
    inputs: Inputs | None,
    cache: Caches,
    store: Store | None,
    salt: str | None,
    cache_dtype: torch.dtype | None,
    options: dict[str, Any],
    save_every: int | None = None,
) -> Generation:
    if save_every is not None and save_every < FORK_TOKENS:
        raise UsageError(f"save_every must be at least {FORK_TOKENS} tokens")
    input_ids, options = with_inputs(inputs, options)
    if others := obstacles(model, options):
        return _bypass(model, input_ids, cache, store, options, others)
    try:
        request = Request(model, input_ids, options)
        images, placement = request.images(model, options), placement_of(model)
        for prompt in request.prompts:
            check_prompt(model, prompt, request.options.get("max_new_tokens") or 0)
    except (InputError, UnsupportedError) as error:
        if options.get("pixel_values") is None:
            raise
        return _bypass(model, input_ids, cache, store, options, [f"these images ({error})"])
    given: list[Any] = list(cache) if isinstance(cache, list | tuple) else [cache] * len(request.prompts)
    if len(given) != len(request.prompts):
        raise InputError(f"there are {len(given)} caches for {len(request.prompts)} prompts")
    stored = None if store is None else ModelStore(model, store, cache_dtype, salt)

    rows, caches = [], []
    for prompt, explicit in zip(request.prompts, given, strict=True):
        past, row = _compute_prompt(model, prompt, explicit, stored, cache_dtype, request, images, save_every)
        rows.append(row)
        caches.append(_cache_in(model, past, 0, row.layout))
        # Generation overwrites these, so this is the last moment to save them.
        if stored and (placement.has_state or request.static):
            _save(stored, caches[-1], row, row.keys, cache_dtype)
    if request.static or len(rows) * request.copies > 1 or not request.mask.all():
        into = StaticCache(model.config, request.total_length) if request.static else keeping_cache(model)
        repeated = [cache for cache in caches for _ in range(request.copies)]
        past = to_transformers(model, repeated, into, request.ids.shape[1] - 1)
        del repeated
    del caches
    setattr(past, LOSSY_MARK, any(row.layout.lossy or row.rounded for row in rows))
    if not stored:
        resume_sliding(past)

    if request.setting("do_sample") and placement.ranks.size > 1:  # every rank must draw the same tokens
        torch.manual_seed(placement.ranks.numbers([int(torch.randint(2**62, ()))])[0][0])
    # The model's own generation config could otherwise pass over the cache.
    fixed: dict[str, Any] = {
        cache_argument(model): past,
        "use_cache": True,
        "cache_implementation": None,
        "prefill_chunk_size": None,
    }
    fixed |= {"position_ids": images.positions} if images else {}
    with evaluating(model):
        output = model.generate(input_ids=request.ids, attention_mask=request.mask, **request.options | fixed)
    if images:
        images.leave_shifts()
    if stored and not request.static:
        _save_afterwards(model, stored, request, rows, past, getattr(output, "sequences", output), cache_dtype)
    return Generation(output, [row.restored for row in rows], [row.miss for row in rows])


def _bypass(
    model: Model, input_ids: Any, cache: Caches, store: Store | None, options: dict[str, Any], reasons: list[str]
) -> Generation:
    if cache is not None:
        raise UnsupportedError(f"a restored cache cannot be used with {', '.join(reasons)}")
    log.info("The store is bypassed, since a restored cache cannot be used with %s.", reasons[0])
    if store is not None:
        store.note_miss("bypassed")
    ids = {} if input_ids is None else {"input_ids": torch.atleast_2d(torch.as_tensor(input_ids)).to(model.device)}
    rows = len(ids["input_ids"]) if ids else 0
    return Generation(model.generate(**ids, **options), [0] * rows, [None if store is None else "bypassed"] * rows)


def _compute_prompt(
    model: Model,
    prompt: torch.Tensor,
    explicit: KVCache | None,
    stored: ModelStore | None,
    dtype: torch.dtype | None,
    request: Request,
    images: Images | None,
    save_every: int | None,
) -> tuple[Cache, _Row]:
    """Like `model.generate`, it computes in one piece unless it must stop: a piece after the first needs a mask."""
    prefix, saveable, shared, miss = KVCache([]), True, 0, None
    keys, end = images.keys if images else prompt, len(prompt) - 1
    if explicit is not None:
        prefix = usable_prefix(model, explicit, prompt, images)
        # Values that are known only by their shape, or were rounded further, must not pass for the store's own.
        saveable = explicit.layout.model is not None and not (stored and is_narrower(explicit.layout, stored.part))
    if stored and prefix.tokens < end:
        hit, shared, miss = stored.load(keys, end, images)
        if hit.tokens > prefix.tokens:
            prefix, saveable = hit, True
    own = placement_of(model).shape
    rounded = is_narrower(prefix.layout, own) or is_narrower(with_dtype(own, dtype), own)
    prefix = prefix.to_dtype(dtype) if dtype else prefix
    past = to_transformers(model, [prefix], keeping_cache(model), share=True)
    row = _Row(prefix.layout, prefix.tokens, saveable, rounded, keys, miss)
    done, piece_tokens = prefix.tokens, request.setting("prefill_chunk_size") or len(prompt)
    if stored:
        likely = [shared, *likely_forks(prompt, request.message_ends(), save_every)]
        for point in save_points(own, range(done, end), likely, images):
            prefill(model, prompt[:point], past, done, piece_tokens, images)
            so_far = KVCache(read_layers(model, past), end=point, lossy=prefix.layout.lossy)
            _save(stored, so_far, row, keys, dtype, saved=done if done > prefix.tokens else 0)
            done = point
    prefill(model, prompt[:-1], past, done, piece_tokens, images)
    if dtype and (computed := len(prompt) - 1 - prefix.tokens):
        for layer in read_layers(model, past, tokens=computed).values():
            for tensor in (tensor for tensor in layer.tensors.values() if tensor.dtype != dtype):
                tensor.copy_(rounded_to(tensor, dtype))
    layers = read_layers(model, past) if len(prompt) > 1 else {}
    layout = KVCache(layers, end=len(prompt) - 1, lossy=prefix.layout.lossy).layout
    return past, row._replace(layout=layout)


def _cache_in(model: Model, past: Cache, number: int, before: Layout, grown: int = 0) -> KVCache:
    """A row of a batch without its padding. It had the layout `before`, and has since grown by so many tokens."""
    if not before.tokens + grown:
        return KVCache([])
    layers = {}
    for index, layer in read_layers(model, past, number).items():
        held = grown + (before.layers[index].tokens if before.tokens else 0)
        layers[index] = replace(layer, tensors={name: t[:, t.shape[1] - held :] for name, t in layer.tensors.items()})
    return KVCache(layers, end=before.tokens + grown, lossy=before.lossy)


def _save_afterwards(
    model: Model,
    stored: ModelStore,
    request: Request,
    rows: list[_Row],
    past: Cache,
    sequences: torch.Tensor,
    dtype: torch.dtype | None,
) -> None:
    """Each prompt is saved, and again with its reply, for a next turn that may tokenise the reply otherwise."""
    width, has_state = request.ids.shape[1], placement_of(model).has_state
    grown = int(past.get_seq_length()) - (width - 1)
    if grown < 1:
        return
    # Beams move between rows, so a row's cache is not that of the sequence returned for it.
    follows_output = (request.setting("num_beams") or 1) == 1 and grown == sequences.shape[1] - width
    # Once any row passes a dynamic RoPE's length, the keys of all rows change.
    follows_output &= is_reusable(model, sequences.shape[1] - 1)
    for number, (prompt, row) in enumerate(zip(request.prompts, rows, strict=True)):
        cache = _cache_in(model, past, number * request.copies, row.layout, grown)
        reply = request.until_end(sequences[number * request.copies, width:-1].cpu()) if follows_output else prompt[:0]
        ids = torch.cat([row.keys, reply])
        for end in sorted({len(prompt), len(ids)}):
            if not has_state or (follows_output and end == cache.tokens):
                _save(stored, cache.select(end=end), row, ids, dtype)


def _save(
    stored: ModelStore, cache: KVCache, row: _Row, ids: torch.Tensor, dtype: torch.dtype | None, saved: int = 0
) -> None:
    """An exact cache goes whole, to fill any tier that lacks its beginning. Lossy values are never encoded again."""
    start = max(row.restored, saved) if cache.layout.lossy else saved - saved % ENTRY_TOKENS
    if row.saveable and start < cache.tokens:
        part = cache.select(start=start)
        stored.save(part.to_dtype(dtype) if dtype else part, ids)


class FirstTokenClock(BaseStreamer):
    """A `streamer` that notes `perf_counter()` when the first new token has been chosen."""

    def __init__(self) -> None:
        self.time, self._calls = 0.0, 0

    def put(self, value: torch.Tensor) -> None:
        self._calls += 1
        if self._calls == 2:  # the first call brings the prompt
            self.time = perf_counter()

    def end(self) -> None:
        pass

"""What a request asks of the store, and the token ids under which its cache is kept."""

import json
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvcompress.connectors.vllm.settings import Settings, log
from kvcompress.connectors.vllm.versions import needs_whole_prompt
from kvcompress.storage.keys import FEWEST_PLACEHOLDERS, stand_ins

BYPASS_REASONS = (
    *("embeddings", "pooling", "streaming_input", "unnamed_media", "no_salt", "wrong_params", "opted_out"),
    *("adapter", "lookup_failed", "reset"),
)

_UNPROTECTED = "nothing was protected: that needs allow_protect on the server, and saving"


class _Params(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A request's `kv_transfer_params["kvcompress"]`."""

    load: bool = True
    save: bool = True
    protect: bool = False
    expect: int | None = None  # tokens that a prefill server is storing
    error: str | None = None  # from its reply, which a proxy passes on


class Wishes(NamedTuple):
    load: bool = False
    save: bool = False
    reason: str | None = None  # why it does neither
    error: str | None = None  # for the client
    delivers: bool = False  # a decode server will wait for its cache
    expect: int = 0  # it waits for so many tokens itself
    protect: bool = False  # its prompt, once that is stored


def wishes_of(request: Any, settings: Settings, config: Any) -> Wishes:
    """`config` is vLLM's `VllmConfig`."""
    reasons = {
        "embeddings": request.prompt_embeds is not None,
        "pooling": request.pooling_params is not None,
        "streaming_input": request.resumable,  # its earlier tokens may be rewritten
        "unnamed_media": request.mm_features and not _media_have_names(request, config),
        "no_salt": settings.require_salt and not request.cache_salt,
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        return Wishes(reason=reason)
    try:
        given = dict(request.kv_transfer_params or {})
        asked = msgspec.convert(given.get("kvcompress", {}), _Params)
    except (TypeError, ValueError) as error:  # it may be a misspelt opt-out, so nothing is stored
        log.warning("A request bypasses the store, since its kv_transfer_params are wrong: %s", error)
        return Wishes(reason="wrong_params", error=f"the store was bypassed: {error}; it takes load, save and protect")
    role = config.kv_transfer_config
    load = asked.load and role.is_kv_consumer and not needs_whole_prompt(request)
    save = asked.save and role.is_kv_producer
    delivers = save and (bool(given.get("do_remote_decode")) or not role.is_kv_consumer)
    protect = asked.protect and settings.allow_protect and save
    refusal = _UNPROTECTED if asked.protect != protect else None
    reason = None if load or save else "opted_out"
    return Wishes(load, save, reason, refusal, delivers, (asked.expect or 0) * load, protect)


def key_ids(request: Any, media_settings: str) -> NDArray[np.int64]:
    """Its token ids, with each medium's placeholders replaced by numbers that no token has, drawn from its hash."""
    ids = np.array(request.all_token_ids[:], np.int64)
    for medium in request.mm_features or ():
        placeholders = ids[medium.mm_position.offset :][: medium.mm_position.length]
        named = json.dumps([medium.identifier, medium.modality, media_settings]).encode()
        placeholders[:] = stand_ins(named, placeholders)
    return ids


def sure_end(request: Any, end: int) -> int:
    """A hit must not end so early in a medium that its keys could be another's."""
    offsets = (medium.mm_position.offset for medium in request.mm_features or ())
    return min((offset for offset in offsets if offset < end < offset + FEWEST_PLACEHOLDERS), default=end)


def media_settings_of(config: Any) -> str:
    """What a server does to every medium, which its identifier may not show."""
    names = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
    given = [getattr(config.model_config.multimodal_config, name, None) for name in names]
    return json.dumps(given, sort_keys=True, default=str)


def _media_have_names(request: Any, config: Any) -> bool:
    """With both of its own caches off, vLLM numbers media in place of hashing them, and numbers repeat."""
    media = config.model_config.multimodal_config
    is_hashed = config.cache_config.enable_prefix_caching or (media is not None and media.mm_processor_cache_gb != 0)
    return is_hashed and all(medium.mm_position.length >= FEWEST_PLACEHOLDERS for medium in request.mm_features)

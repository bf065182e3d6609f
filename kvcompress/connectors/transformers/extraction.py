"""Takes a cache out of a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Cache

from kvcompress.connectors.transformers.caches import JOINED_MARK, LOSSY_MARK, keeping_cache, read_layers
from kvcompress.connectors.transformers.forward import Model, check_prompt, evaluating, forward
from kvcompress.connectors.transformers.identity import identify
from kvcompress.connectors.transformers.images import Images, has_placeholders, hides_placeholders
from kvcompress.connectors.transformers.layers import KeepingWindowLayer
from kvcompress.connectors.transformers.placement import placement_of
from kvcompress.connectors.transformers.request import Inputs, left_padding, unknown_inputs, with_inputs
from kvcompress.core.cache import KVCache, TokenIds, as_token_ids, require_cache
from kvcompress.core.errors import InputError, UnsupportedError, UsageError
from kvcompress.core.tensors import rounded_to
from kvcompress.storage.index.plan import first_needed

# Activations grow with the piece, and its mask with the prompt too. These bound what prefill needs beside the cache.
PIECE_TOKENS = 2048
_MASK_ENTRIES = 2**25
_POSITION_TOLERANCE = 0.03  # a few times the rounding of bf16


def extract(
    model: Model, token_ids: Inputs, *, dtype: torch.dtype | None = None, piece_tokens: int = PIECE_TOKENS
) -> KVCache:
    """Prefills one sequence and returns its cache, rounded to `dtype` if that is given.

    It takes ids, or what `apply_chat_template` or a processor returns. Under tensor parallelism the cache holds this
    rank's heads; `gather` joins them. Recurrent state cannot be cut back, so for a model that has some the last token
    is left out, and the cache serves this prompt as well as longer ones.
    """
    ids, images = one_prompt(model, token_ids)
    if placement_of(model).has_state and len(ids) > 1:
        ids = ids[:-1]
    past = keeping_cache(model)
    prefill(model, ids, past, 0, piece_tokens, images)
    for layer in past.layers if dtype else ():
        # In place of the originals, one at a time, so that the cache is never there twice.
        for name in ("keys", "values"):
            if (tensor := getattr(layer, name, None)) is not None and dtype:
                setattr(layer, name, rounded_to(tensor, dtype))
    return KVCache(read_layers(model, past), images.keys[: len(ids)] if images else ids, model=identify(model))


def one_prompt(model: Model, given: Inputs) -> tuple[torch.Tensor, Images | None]:
    """Its `[tokens]` ids, checked."""
    token_ids, inputs = with_inputs(given, {})
    ids = as_token_ids(token_ids)  # type: ignore[arg-type]
    if not len(ids):
        raise InputError("the prompt is empty")
    if not torch.as_tensor(inputs.get("attention_mask", True)).all():
        raise InputError("the prompt is padded; tokenise it alone")
    with _refusing():
        if inputs and (others := unknown_inputs(model, inputs)):
            raise UnsupportedError(", ".join(others))
        images = Images.of(model, ids, inputs)
    check_prompt(model, ids)
    return ids, images


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"a cache's token ids cannot stand for a prompt with {error}") from None


@torch.no_grad()
def prefill(
    model: Model,
    ids: torch.Tensor,
    past: Cache,
    done: int,
    piece_tokens: int = PIECE_TOKENS,
    images: Images | None = None,
) -> None:
    """Computes `[tokens]` ids from `done` on. Windows keep what a store or the same prompt again would need."""
    if piece_tokens < 1:
        raise UsageError("a piece must hold at least one token")
    has_windows = any(isinstance(layer, KeepingWindowLayer) for layer in past.layers)
    masked_tokens = min(piece_tokens, max(_MASK_ENTRIES // max(len(ids), 1), 32))
    with evaluating(model):
        while done < len(ids):
            stop = min(done + (masked_tokens if done or has_windows else piece_tokens), len(ids))
            stop, inputs = images.piece(done, stop) if images else (stop, {})
            forward(model, ids[None, done:stop], past, 1, **inputs)
            done = stop
            for layer in past.layers:
                if isinstance(layer, KeepingWindowLayer):
                    layer.keep_from(first_needed(layer.sliding_window, layer.get_seq_length() - 1))


def gather(model: Model, cache: KVCache) -> KVCache:
    """Every head of a cache, on every rank, from each rank's part. Without tensor parallelism, the cache itself."""
    require_cache(cache)
    whole = all(layer.heads == layer.total_heads for layer in cache.layout.layers.values())
    return cache if whole else placement_of(model).ranks.whole(cache)


def from_transformers(
    model: Model,
    past: Any,
    token_ids: torch.Tensor | TokenIds,
    attention_mask: torch.Tensor | None = None,
    *,
    row: int | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> KVCache:
    """A view of one sequence of the cache object that `model` filled.

    `token_ids` may have one id more than the cache has tokens, as the output of `generate` does. For a batch, give
    the `[batch, tokens]` ids, the `row` to take and, if it was padded on the left, the prompts' `attention_mask`;
    positions must then have been counted from each row's first real token, as `generate` does. The rows of a beam
    search's cache are not those of its output. A prompt with images needs the `inputs` that its processor gave.
    """
    if not hasattr(past, "layers"):
        raise InputError(f"expected a Transformers cache object, not a {type(past).__name__}")
    if getattr(past, JOINED_MARK, False):
        raise InputError("the cache holds documents that were cached apart, so it is not that of its tokens")
    rows = max((len(layer.keys) for layer in past.layers if getattr(layer, "keys", None) is not None), default=0)
    if (row is None and rows != 1) or not 0 <= (row or 0) < rows:
        raise InputError(f"the cache holds {rows} sequences; say which with row=")
    given = torch.as_tensor(token_ids) if rows > 1 else None
    if given is not None and given.ndim == 2 and len(given) != rows:
        raise InputError(
            f"the cache holds {rows} sequences and the ids {len(given)}; a beam search's cache cannot be taken"
        )
    ids, length = as_token_ids(token_ids if given is None or given.ndim < 2 else given[row]), int(past.get_seq_length())
    if len(ids) - length not in (0, 1):
        raise InputError(f"there are {len(ids)} token ids, but the cache holds {length} tokens")
    padding = 0 if attention_mask is None else left_padding(attention_mask)[row or 0]
    ids = ids[padding:length]
    check_prompt(model, ids)
    layers = read_layers(model, past, row or 0, len(ids))
    keys = _keys_of(model, ids, inputs or {}, is_alone=rows == 1 and not padding)
    cache = KVCache(layers, keys, model=identify(model), lossy=getattr(past, LOSSY_MARK, False))
    if padding and not cache.layout.lossy:
        _check_positions(model, cache, ids)
    return cache


def _keys_of(model: Model, ids: torch.Tensor, inputs: Mapping[str, Any], is_alone: bool) -> torch.Tensor:
    """Placeholders are the same for every image, so they must never be a cache's token ids."""
    keys, is_described = ids, bool(inputs) and not unknown_inputs(model, with_inputs(inputs, {})[1])
    if inputs.get("pixel_values") is not None and not is_alone:
        with _refusing():
            raise UnsupportedError("images in a batch, or with padding")
    if inputs and is_alone:
        prompt, images = one_prompt(model, inputs)
        if images and not ids[: len(prompt)].equal(prompt):
            raise InputError("the token ids do not begin with the input_ids of the inputs")
        keys = torch.cat([images.keys, ids[len(prompt) :]]) if images else ids
    if has_placeholders(model, keys) or (hides_placeholders(model) and not is_described):
        raise InputError(
            "the prompt may have images or other media, and token ids do not tell one from another; "
            "give inputs=, the processor's whole output"
        )
    return keys


def _check_positions(model: Model, cache: KVCache, ids: torch.Tensor) -> None:
    """A plain forward pass counts padding as positions, and then a row's keys are not those of its own tokens."""
    whole = [index for index, layer in cache.layout.layers.items() if layer.tensors and layer.tokens == cache.tokens]
    for index in whole[:1]:
        for name, expected in extract(model, ids[:1]).layers[index].tensors.items():
            found = cache.layers[index].tensors[name][:, :1].float()
            if (found - expected).norm() > _POSITION_TOLERANCE * expected.float().norm():
                raise InputError("the row's first token is not at position 0; prefill with position_ids from the mask")

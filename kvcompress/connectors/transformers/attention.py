"""Gets between a Transformers model and its attention, to see queries and to change masks."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from kvcompress.connectors.transformers.forward import Model, text_config

_IMPLEMENTATION = "kvcompress"


class Attention(NamedTuple):
    """What one layer's attention is about to compute."""

    layer: int
    query: torch.Tensor  # [rows, query heads, queries, width]
    key: torch.Tensor  # [rows, KV heads, keys, width]
    mask: torch.Tensor  # [rows, 1 or query heads, queries, keys], which is added to the logits
    scaling: float

    def weights(self) -> torch.Tensor:
        """The first row's float32 `[query heads, queries, keys]`."""
        groups = self.query.shape[1] // self.key.shape[1]
        logits = self.query[0].float() @ self.key[0].float().repeat_interleave(groups, 0).mT
        return (logits * self.scaling + self.mask[0]).softmax(-1).nan_to_num()


# Gives the mask to use instead.
Hook = Callable[[Attention], torch.Tensor]
_hooks = ContextVar[tuple[Hook, ...]]("kvcompress_attention", default=())
# A config is shared between threads. By its id: the implementation that it had, and how many calls have hooked it.
_swapped: dict[int, tuple[str, int]] = {}
_swapping = threading.Lock()


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    for hook in _hooks.get():
        attention_mask = hook(Attention(module.layer_idx, query, key, attention_mask, scaling))
    # Only a model's own function knows of its learned sinks and capped logits.
    is_eager = _swapped.get(id(module.config), ("", 0))[0] == "eager"
    needs_own = is_eager or any(options.get(name) is not None for name in ("softcap", "s_aux"))
    attend = sys.modules[type(module).__module__].eager_attention_forward if needs_own else sdpa_attention_forward
    return attend(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)


@contextmanager
def hooked(model: Model, hook: Hook) -> Iterator[None]:
    """Only this thread's passes meet the hook."""
    config = text_config(model)
    with _swapping:
        before, users = _swapped.get(id(config), (config._attn_implementation, 0))
        _swapped[id(config)], config._attn_implementation = (before, users + 1), _IMPLEMENTATION
    token = _hooks.set((*_hooks.get(), hook))
    try:
        yield
    finally:
        _hooks.reset(token)
        with _swapping:
            _swapped[id(config)] = before, _swapped[id(config)][1] - 1
            if not _swapped[id(config)][1]:
                config._attn_implementation = _swapped.pop(id(config))[0]

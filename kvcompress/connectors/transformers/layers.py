"""Reads and fills one layer of a Transformers cache object."""

from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer

from kvcompress.core.errors import UnsupportedError

Tensors = dict[str, torch.Tensor]

# Exact classes: a subclass may keep more than we know of. By name, since some are missing in some versions.
_KNOWN = {
    getattr(cache_utils, name, None)
    for name in (
        "DummyLayer",
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "StaticLayer",
        "StaticSlidingWindowLayer",
        "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndStaticFullAttentionLayer",
    )
}


class KeepingWindowLayer(DynamicLayer):
    """A sliding-window layer that drops tokens only when told to, so that they can still be saved.

    The model's mask applies the window either way.
    """

    is_sliding = True

    def __init__(self, sliding_window: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sliding_window, self.dropped = sliding_window, 0

    def get_seq_length(self) -> int:
        return self.dropped + super().get_seq_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return super().get_seq_length() + query_length, self.dropped

    def keep_from(self, position: int) -> None:
        if position > self.dropped and self.keys is not None and self.values is not None:
            self.keys, self.values = (x[:, :, position - self.dropped :].clone() for x in (self.keys, self.values))
            self.dropped = position


def read_layer(layer: Any, index: int) -> tuple[Tensors, Tensors]:
    """Views of its `[batch, heads, tokens, width]` tensors, and of its `[batch, ...]` states."""
    if type(layer) not in _KNOWN and type(layer) is not KeepingWindowLayer:
        raise UnsupportedError(f"layer {index} keeps its cache in a {type(layer).__name__}, which is not supported")
    tensors = {}
    if getattr(layer, "keys", None) is not None and layer.keys.ndim == 4:
        # A static layer has room for more tokens than it holds.
        held = slice(int(layer.get_seq_length())) if hasattr(layer, "max_cache_len") else slice(None)
        tensors = {"key": layer.keys[:, :, held], "value": layer.values[:, :, held]}
    states = {
        f"{kind}_{number}": state
        for kind in ("conv", "recurrent")
        for number, state in getattr(layer, f"{kind}_states", {}).items()
        if state is not None
    }
    return tensors, states


def fill_layer(layer: Any, tensors: Tensors, states: Tensors, length: int, share: bool = False) -> None:
    """Makes an empty layer hold copies of these, as if it had seen `length` tokens.

    With `share`, a layer that never writes in place holds the tensors themselves.
    """
    if tensors:
        key, value = tensors["key"], tensors["value"]
        if hasattr(layer, "cumulative_length_int") and key.shape[2] < min(length, layer.max_cache_len):
            # A static window is full at one token more than is ever read again.
            key, value = (torch.nn.functional.pad(x, (0, 0, 1, 0)) for x in (key, value))
        if share and type(layer) in (DynamicLayer, KeepingWindowLayer):
            layer.update(key[:, :, :0], value[:, :, :0])
            layer.keys, layer.values = key, value
        else:
            layer.update(key, value)
        if isinstance(layer, KeepingWindowLayer):
            layer.dropped = length - key.shape[2]
        elif getattr(layer, "is_sliding", False):
            setattr(layer, "cumulative_length_int" if hasattr(layer, "max_cache_len") else "cumulative_length", length)
    for name, state in states.items():
        kind, _, number = name.partition("_")
        getattr(layer, f"update_{kind}_state")(state, int(number))
        layer.has_previous_state[int(number)] = True
    if states and hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def window_of(layer: Any) -> int | None:
    window: int | None = getattr(layer, "sliding_window", None)
    return window


def forget_state_updates(layer: Any) -> None:
    """For a layer that is used once. Overwriting its state in place would spoil what a backward pass needs of it."""
    if hasattr(layer, "update_recurrent_state"):
        layer.update_recurrent_state = lambda state, *_, **__: state

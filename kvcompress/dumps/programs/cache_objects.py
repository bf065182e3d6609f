"""Transformers' cache objects in a torch file. They are unpickled as plain records, so none of their code runs."""

import re
from typing import Any, NamedTuple

import torch

from kvcompress.core.errors import InputError, UnsupportedError
from kvcompress.dumps.hints import DumpHints
from kvcompress.dumps.layout import VERSION, LayerMetadata, Metadata

# A subclass, or another model's own class, may keep more than we know of.
READ = re.compile(
    r"transformers\.cache_utils\.((Dynamic|Static|Hybrid|Offloaded)Cache|DummyLayer|(Dynamic|Static)(SlidingWindow)?Layer"
    r"|LinearAttention(And(Static)?FullAttention)?Layer)"
    r"|transformers\.models\.(qwen3_next\.modeling_qwen3_next\.Qwen3NextDynamic|lfm2\.modeling_lfm2\.Lfm2HybridConv)Cache"
)
# What they hold beside tensors and plain containers.
HELD = re.compile(r"torch\.device|(__builtin__|builtins)\.set")


class Record:
    """An object's attributes. A subclass stands in for each class, under its name."""


class _Layer(NamedTuple):
    """`[batch, heads, tokens, width]` tensors, `[batch, ...]` states, and how many tokens it has seen, if known."""

    tensors: dict[str, torch.Tensor]
    states: dict[str, torch.Tensor]
    window: int | None
    end: int | None
    capacity: int | None = None  # of a static layer


def stand_in(name: str) -> type[Record]:
    return type(name.rpartition(".")[2], (Record,), {})


def contents_of(cache: Record, hints: DumpHints) -> tuple[dict[str, torch.Tensor], Metadata]:
    """Its tensors under our names, each with its batch axis."""
    kind, fields = type(cache).__name__, vars(cache)
    try:
        layers = [_layer(layer) for layer in fields["layers"]] if "layers" in fields else _older_layers(kind, fields)
    except InputError:
        raise
    except (AttributeError, IndexError, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its {kind} is not as Transformers 4.46 to 5.27 have it ({error!r})") from None
    ends = {layer.end for layer in layers if layer.end is not None}
    if len(ends) != 1:
        raise InputError(f"its {kind} is empty, or does not say how many tokens it has seen")
    tensors: dict[str, torch.Tensor] = {}
    for index, layer in enumerate(layers):
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.tensors.items()}
        tensors |= {f"layers.{index}.state.{name}": state for name, state in layer.states.items()}
    end = ends.pop()
    longest = max(layer.capacity or 0 for layer in layers)
    windows = {}
    for index, layer in enumerate(layers):
        window = layer.window
        # A static layer is cut to the cache's length, so one that has not slid may have a longer window.
        if window and layer.capacity == longest and end <= longest:
            known = hints.model().windows if hints.model else ()
            window = known[index] if index < len(known) else None
        windows[index] = LayerMetadata(window=window)
    return tensors, Metadata(VERSION, end=end, layers=windows)


def _layer(layer: Record) -> _Layer:
    kind, fields = type(layer).__name__, vars(layer)
    states: dict[str, torch.Tensor] = {}
    for name in ("conv", "recurrent"):
        held = fields.get(f"{name}_states")
        states |= _states(name, held if isinstance(held, dict) else {0: held})
    key, value, window, end = fields.get("keys"), fields.get("values"), None, None
    if "Sliding" in kind:
        window = int(fields.get("sliding_window") or fields["max_cache_len"])
        end = int(fields.get("cumulative_length_int", fields["cumulative_length"]))
    elif "Static" in kind and "cumulative_length" in fields:
        end = int(fields["cumulative_length"])
    return _attention(key, value, "Static" in kind, window, end)._replace(states=states)


def _older_layers(kind: str, fields: dict[str, Any]) -> list[_Layer]:
    """Before Transformers 4.54, and in its hybrids, there is a list of each kind of tensor."""
    layers = []
    for index, (key, value) in enumerate(zip(fields["key_cache"], fields["value_cache"], strict=True)):
        window = key.shape[2] if kind == "HybridCache" and fields["is_sliding"][index] else None
        layer = _attention(key, value, kind in ("StaticCache", "HybridCache"), None, None)
        if window:  # it does not count the tokens that it has dropped
            layer = layer._replace(window=window, end=None)
        if not layer.tensors:
            for name, field in (("conv", "conv_cache"), ("conv", "conv_states"), ("recurrent", "recurrent_states")):
                layer.states.update(_states(name, {0: fields[field][index]} if field in fields else {}))
        layers.append(layer)
    return layers


def _attention(key: Any, value: Any, is_static: bool, window: int | None, end: int | None) -> _Layer:
    if not isinstance(key, torch.Tensor) or not key.numel():
        return _Layer({}, {}, None, None)
    if end is None and is_static:  # Transformers 4 too takes such a layer's length from its zeros
        is_used = key.ne(0).any(3).any(1).any(0)
        if not is_used[: (end := int(is_used.sum()))].all():
            raise InputError("a static layer has unused slots between its tokens, so their positions are unknown")
    end = key.shape[2] if end is None else end
    tensors = {"key": key[:, :, :end], "value": value[:, :, :end]}
    return _Layer(tensors, {}, window, end, key.shape[2] if is_static else None)


def _states(kind: str, held: dict[int, Any]) -> dict[str, torch.Tensor]:
    return {f"{kind}_{number}": state for number, state in held.items() if state is not None and state.numel()}

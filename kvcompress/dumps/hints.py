"""What a user can say about a dump that does not describe itself, and about one to be written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from kvcompress.core.errors import InputError, MismatchError, UsageError
from kvcompress.core.layout import LayerLayout, Layout, ModelId

if TYPE_CHECKING:
    import torch

AXES = ("layers", "kv", "batch", "heads", "tokens", "dim")
_SYNONYMS = {"2": "kv", "kv_heads": "heads", "head_dim": "dim"}

Axes = tuple[str, ...]


def parse_axes(text: str) -> Axes:
    """As in `tokens,heads,dim`."""
    axes = tuple(_SYNONYMS.get(word, word) for word in text.lower().strip("[]() ").replace(",", " ").split())
    if len(set(axes)) < len(axes) or not {"heads", "tokens", "dim"} <= set(axes) <= set(AXES):
        raise UsageError(
            f"the layout {text!r} must name heads, tokens and dim once each, in the tensors' order, and may name "
            "layers, kv and batch too; for example tokens,heads,dim"
        )
    return axes


class ModelShape(NamedTuple):
    """`heads` has each number of KV heads that one of its layers may hold."""

    layers: int
    heads: tuple[int, ...]
    model_type: str
    head_dim: int
    windows: tuple[int | None, ...]
    shared_layers: int

    @classmethod
    def of(cls, config: Any) -> Self:
        """From a Transformers config."""
        try:
            text = config.get_text_config(decoder=True)
            heads = [getattr(text, "num_key_value_heads", None) or text.num_attention_heads]
            if getattr(text, "multi_query", False) and not getattr(text, "new_decoder_architecture", False):
                heads = [1]
            heads += [1] * bool(getattr(text, "kv_lora_rank", None))  # a latent, in engines that keep that
            heads += filter(None, [getattr(text, "num_global_key_value_heads", None)])
            head_dim = vars(text).get("head_dim") or getattr(text, "hidden_size", 0) // text.num_attention_heads
            window, layers = vars(text).get("sliding_window"), text.num_hidden_layers
            kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * layers
            windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
            return cls(
                layers, tuple(heads), text.model_type, head_dim, windows, vars(text).get("num_kv_shared_layers") or 0
            )
        except AttributeError as error:
            raise InputError(f"the model's config does not give its cache's shape ({error}); give --layout") from None

    def total_heads(self, heads: int, ranks: int) -> int | None:
        """The layer's heads, if each of so many ranks can hold `heads` of them. Surplus ranks hold replicas."""
        return next((n for n in self.heads if n == heads * ranks or (heads == 1 and not ranks % n)), None)

    def require_heads(self, layout: Layout) -> None:
        """For any model. An engine may leave out the last layers, if they share another's cache."""
        heads = {layer.total_heads for layer in layout.layers.values() if layer.tensors}
        if layout.num_layers not in (self.layers, self.layers - self.shared_layers) or not heads <= {*self.heads}:
            raise MismatchError(
                f"it has {layout.num_layers} layers of {max(heads, default=0)} KV heads, "
                f"where the model has {self.layers} of {self.heads[0]}"
            )

    def require_shape(self, layout: Layout) -> None:
        """For a model whose layers all hold keys and values of one size."""
        wanted = f"{self.heads[0]} head{'s' * (self.heads[0] != 1)} of key {self.head_dim} and value {self.head_dim}"
        for index in range(max(self.layers, layout.num_layers)):
            found, expected = (
                layout.layers.get(index, LayerLayout()).describe(),
                wanted if index < self.layers else "none",
            )
            if found != expected:
                raise MismatchError(f"layer {index} holds {found}, where the model has {expected}")


@dataclass(frozen=True)
class DumpHints:
    """`model` is called only for a dump that needs it, since loading a config takes seconds."""

    axes: Axes | None = None
    model: Callable[[], ModelShape] | None = None
    token_ids: torch.Tensor | None = None  # [tokens] or [batch, tokens]
    shards: bool = False
    row: int | None = None
    identity: ModelId | None = None
    block_size: int | None = None


@dataclass(frozen=True)
class Target:
    """What the program that will read a file expects. What is None is as the cache came, or else that one's default."""

    model: Callable[[], ModelShape] | None = None
    model_name: str | None = None
    dtype: torch.dtype | None = None
    flash_attn: bool | None = None
    streams: int | None = None
    session: bool | None = None

    def shape(self) -> ModelShape:
        if self.model is None:
            raise UsageError("this file's arrangement depends on the model; give --model, or config= in Python")
        return self.model()

    def require_plain(self) -> None:
        if (self.flash_attn, self.streams, self.session) != (None, None, None):
            raise UsageError("--flash-attn, --streams and --session are only for llama.cpp's files")

"""vLLM's blocks as a `PagedCache`. Each layer's layout follows from its attention backend."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from kvcompress.connectors.paged import Blocks, PagedCache, PagedLayer, paged_layer
from kvcompress.connectors.vllm.identity import channel_orders
from kvcompress.connectors.vllm.settings import log
from kvcompress.connectors.vllm.versions import block_sizes, frees_blocks_outside_window
from kvcompress.core.errors import UnsupportedError
from kvcompress.core.layout import ModelId
from kvcompress.storage.keys import ENTRY_TOKENS

_LAYOUTS = {
    "CPU_ATTN (vec)": "cpu",
    "CPU_ATTN (vec16)": "cpu",
    **dict.fromkeys(("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "ROCM_AITER_UNIFIED_ATTN"), "gpu"),
    **dict.fromkeys(("FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV"), "gpu"),
    **dict.fromkeys(("CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"), "latent"),
}
_UNUSUAL = {"PrefillPrefixLMAttention", "CrossAttention", "RSWAAttention", "StaticSinkAttention"}
_PLAIN_TYPES = ("auto", "float16", "bfloat16", "float32")
_FP8_TYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")


class Pages(NamedTuple):
    cache: PagedCache
    block_sizes: list[int]  # for each cache group
    whole_windows: bool


def find_pages(config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor], model: ModelId) -> Pages:
    """`config` is the `VllmConfig`, `cache_config` the `KVCacheConfig`, and `tensors` what vLLM registers."""
    layers: dict[int, PagedLayer] = {}
    whole_windows, probed, sizes = False, set(), block_sizes(cache_config)
    for number, group in enumerate(cache_config.kv_cache_groups):
        for name in group.layer_names:
            attention = config.compilation_config.static_forward_context[name]
            if getattr(attention, "kv_sharing_target_layer_name", None):
                continue
            backend = _backend_of(name, attention)
            if (index := _index_of(name)) in layers:
                raise UnsupportedError(f"layer {index} has several caches, such as {name}, which is not supported")
            layers[index] = _layer(config, backend, attention, tensors[name], number)
            if (kind := (backend, tensors[name].shape, attention.kv_cache_dtype)) not in probed:
                _probe(backend, attention, tensors[name])
            probed.add(kind)
            # Any block that a load gets may enter vLLM's prefix cache and serve a shorter prompt, so it must be
            # filled. The entries that a window needs are enough only if it gets none before them.
            within_entries = frees_blocks_outside_window(group, name) and ENTRY_TOKENS % sizes[number] == 0
            whole_windows |= layers[index].window is not None and not within_entries
    cache = PagedCache(layers, model, config.model_config.get_total_num_hidden_layers())
    return Pages(cache, sizes, whole_windows)


def _backend_of(name: str, attention: Any) -> str:
    if unusual := _UNUSUAL.intersection(kind.__name__ for kind in type(attention).__mro__):
        raise UnsupportedError(f"{name} is a {unusual.pop()}, whose cache does not follow from a prefix's tokens alone")
    backend: str = attention.get_attn_backend().get_name()
    if backend == "CPU_ATTN":
        backend += f" ({attention.isa})"
    if backend not in _LAYOUTS:
        raise UnsupportedError(
            f"the paged layout of the attention backend {backend}, used by {name}, is unknown to kvcompress; "
            f"it knows {', '.join(_LAYOUTS)}"
        )
    return backend


def _index_of(name: str) -> int:
    try:
        return int(extract_layer_index(name))
    except AssertionError:
        raise UnsupportedError(f"the name {name} does not give one layer's number") from None


def _layer(config: Any, backend: str, attention: Any, memory: torch.Tensor, group: int) -> PagedLayer:
    layout, kind = _LAYOUTS[backend], attention.kv_cache_dtype
    if kind not in (*_PLAIN_TYPES, *_FP8_TYPES) or (kind in _FP8_TYPES and layout == "cpu"):
        raise UnsupportedError(f"the paged layout of the cache dtype {kind} under {backend} is unknown to kvcompress")
    if layout == "latent":
        widths, heads, total_heads = (attention.kv_lora_rank, attention.qk_rope_head_dim), 1, 1
    else:
        widths, heads = (attention.head_size, attention.head_size_v), attention.num_kv_heads
        total_heads = _total_heads(config, heads)
    if (memory.shape[1], memory.shape[3]) != (heads, sum(widths)) or len(attention.kv_cache) != len(memory):
        raise UnsupportedError(f"{backend} packs {attention.layer_name} in a way that is unknown to kvcompress")
    scales = (attention._k_scale, attention._k_scale if layout == "latent" else attention._v_scale)
    return paged_layer(
        layout,
        _as_floats(memory, kind),
        key_width=widths[0],
        scales=scales if kind in _FP8_TYPES else (1.0, 1.0),
        channels=channel_orders(config.model_config, *widths),
        first_head=get_tensor_model_parallel_rank() * total_heads // config.parallel_config.tensor_parallel_size,
        total_heads=total_heads,
        window=getattr(attention, "attention_chunk_size", None) or getattr(attention, "sliding_window", None),
        group=group,
    )


def _total_heads(config: Any, heads: int) -> int:
    """With more ranks than heads, neighbouring ranks hold the same one."""
    ranks, stated = config.parallel_config.tensor_parallel_size, config.model_config.get_total_num_kv_heads()
    if ranks > 1 and heads != max(stated // ranks, 1):
        raise UnsupportedError("the model's layers differ in their heads, so it is unknown how ranks share them")
    return int(heads if ranks == 1 else stated)


def _as_floats(memory: torch.Tensor, kind: str) -> torch.Tensor:
    if kind not in _FP8_TYPES:
        return memory
    return memory.view(torch.float8_e5m2 if kind == "fp8_e5m2" else current_platform.fp8_dtype())


@torch.inference_mode()
def _probe(backend: str, attention: Any, memory: torch.Tensor) -> None:
    """Has the backend's own kernel fill a spare block, and reads that back: a later vLLM may have changed it."""
    layout, (_, heads, size, _) = _LAYOUTS[backend], memory.shape
    if layout == "latent":
        return
    spare, generator = torch.zeros_like(memory[:1]), torch.Generator().manual_seed(0)
    is_fp8 = attention.kv_cache_dtype in _FP8_TYPES
    scales = (attention._k_scale, attention._v_scale) if is_fp8 else (1.0, 1.0)
    floats = _as_floats(spare, attention.kv_cache_dtype)
    layer = paged_layer(layout, floats, key_width=attention.head_size, scales=scales)
    written = []
    for paged in layer.tensors.values():
        values = torch.randn(heads, size, paged.pages.shape[3], generator=generator).to(memory.device)
        written.append(values * (1 if paged.scale is None else paged.scale))
    try:
        key, value = (values.transpose(0, 1).contiguous().to(attention.dtype) for values in written)
        attention.impl.do_kv_cache_update(attention, key, value, spare, torch.arange(size, device=memory.device))
    except Exception as error:  # not every backend writes through this call
        log.info("The layout of %s could not be checked against its kernel (%s).", backend, error)
        return
    _, moves = Blocks([0]).moves(range(size), layer.pages)
    layer.copy_out(moves, found := [torch.empty_like(values) for values in written])
    for ours, values in zip(found, written, strict=True):
        if not (ours - values).norm() <= 0.2 * values.norm():  # fp8 rounds by less
            raise UnsupportedError(f"the attention backend {backend} does not write the {layout} layout in this vLLM")

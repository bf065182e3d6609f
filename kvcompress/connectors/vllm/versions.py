"""What vLLM spells one way in 0.32 and another in 0.35."""

from typing import Any


def block_sizes(cache_config: Any) -> list[int]:
    """For each cache group. A kernel's blocks may be a fraction of these."""
    return [getattr(group, "kv_cache_spec", group).block_size for group in cache_config.kv_cache_groups]


def frees_blocks_outside_window(group: Any, layer_name: str) -> bool:
    if hasattr(group, "manager_cls"):
        return group.manager_cls.__name__ in ("SlidingWindowManager", "ChunkedLocalAttentionManager")
    spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(layer_name, group.kv_cache_spec)
    return type(spec).__name__ in ("SlidingWindowSpec", "ChunkedLocalAttentionSpec")


def needs_whole_prompt(request: Any) -> bool:
    """As prompt logprobs do."""
    newer = getattr(request, "skip_reading_external_kv", None)
    return bool(request.skip_reading_prefix_cache if newer is None else newer)

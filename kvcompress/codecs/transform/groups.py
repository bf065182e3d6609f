"""Which layers are coded together."""

import torch

from kvcompress.core.errors import UnsupportedError, UsageError
from kvcompress.core.layout import Layout

# Wider groups cost more to fit and to decode than they save.
_MAX_GROUP_WIDTH = 8192
# Fitting this takes about 20 GB.
_MAX_KVTC_WIDTH = 2**15


def plan_groups(
    shape: Layout,
    budget_bytes: int,
    group_layers: int | None = None,
    kvtc: bool = False,
    widest: int = _MAX_GROUP_WIDTH,
) -> list[tuple[int, ...]]:
    """By default the largest groups of nearby layers whose matrices fit the budget, or single layers if none do."""
    widths = {index: layer.row_width for index, layer in shape.layers.items() if layer.tensors}
    if group_layers is not None and (kvtc or group_layers < 1):
        raise UsageError("a group needs at least 1 layer, and KVTC's has them all")
    if kvtc and sum(widths.values()) > _MAX_KVTC_WIDTH:
        raise UnsupportedError(
            f"one PCA over {sum(widths.values())} channels is too large; the limit is {_MAX_KVTC_WIDTH}"
        )
    if kvtc or group_layers:
        return groups_of_size(shape, group_layers or len(widths))
    for size in range(len(widths), 1, -1):
        groups = groups_of_size(shape, size)
        group_widths = [sum(widths[index] for index in group) for group in groups]
        matrix_bytes = sum(width**2 for width in group_widths)  # half of the components, in 16 bits
        if matrix_bytes <= budget_bytes and max(group_widths) <= min(widest, _MAX_GROUP_WIDTH):
            return groups
    return groups_of_size(shape, 1)


def groups_of_size(shape: Layout, size: int) -> list[tuple[int, ...]]:
    """Groups of at most `size` layers, as even as can be. Only layers that keep the same tokens share one."""
    by_window: dict[int | None, list[int]] = {}
    for index, layer in shape.layers.items():
        if layer.tensors:
            by_window.setdefault(layer.window, []).append(index)
    parts = (torch.tensor(indices).tensor_split(-(-len(indices) // size)) for indices in by_window.values())
    return sorted(tuple(group.tolist()) for groups in parts for group in groups)

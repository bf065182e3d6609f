"""Where inside a prompt its cache is saved too, since another prompt is likely to share it that far."""

from collections.abc import Iterable

import torch

from kvcompress.connectors.transformers.images import Images
from kvcompress.core.layout import Layout
from kvcompress.storage.index.plan import first_needed


def likely_forks(prompt: torch.Tensor, end_ids: torch.Tensor, interval: int | None) -> list[int]:
    """The ends of a chat's first and last messages, and every `interval` tokens.

    The messages between were each the last of an earlier request.
    """
    ends = (torch.isin(prompt[1:], end_ids).nonzero()[:, 0] + 2).tolist()  # the start token may have an end's id
    return [*ends[:1], *ends[-1:], *(range(interval, len(prompt), interval) if interval else ())]


def save_points(shape: Layout, computed: range, likely: Iterable[int], images: Images | None) -> list[int]:
    """Those among the `computed` positions that saving the whole prompt would not serve."""
    windows = {layer.window for layer in shape.layers.values() if layer.window}
    has_state = any(layer.states for layer in shape.layers.values())
    points = {
        images.outside(point) if images else point
        for point in likely
        if has_state or any(first_needed(size, point) < first_needed(size, computed.stop - 1) for size in windows)
    }
    # A hit cannot end inside an image, so one that ends a little short of where prompts diverge would lose all of it.
    points |= {*images.ends} if images else set()
    return sorted(point for point in points if computed.start < point < computed.stop + (not has_state))

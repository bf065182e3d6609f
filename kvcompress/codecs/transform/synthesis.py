"""From a frame's integers back to a block of cache."""

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.codecs.kernels import active_kernel, multiplies_natively
from kvcompress.codecs.transform.matrices import Columns
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.quantiser import Quantised
from kvcompress.codecs.transform.rows import columns_of, vector_widths, write_host_rows, write_rows
from kvcompress.codecs.transform.side import by_class, token_steps
from kvcompress.codecs.transform.tables import sizes_of
from kvcompress.core.cache import KVCache
from kvcompress.core.layout import Layout
from kvcompress.core.streams import uploaded

_LARGEST = np.finfo(np.float32).max


def synthesise(quantised: Quantised, layout: Layout, profile: Profile, group: int, target: KVCache) -> None:
    """Fills `target`, which has some of the layers and heads of `layout`. Only their columns are computed."""
    columns = columns_of(target.layout, layout)
    sinks = _sink_rows(quantised, layout, columns)
    if multiplies_natively(target.device):
        mean, weights = profile.matrices.native_synthesis(group, columns)
        (step, side, _), rows = quantised, np.empty((layout.tokens, len(mean)), np.float32)
        rows[: len(sinks)], others = sinks, rows[len(sinks) :]
        integers = quantised.others, *by_class(side.shift_classes)
        if weights.synthesise(
            active_kernel(), *integers, token_steps(step, side.step_classes), *side.links, mean, others
        ):
            return write_host_rows(rows, target, profile.ropes)
    computed = _in_torch(quantised, profile, group, columns, target.device)
    write_rows(torch.cat([uploaded(sinks, target.device), computed]) if len(sinks) else computed, target, profile.ropes)


@np.errstate(all="ignore")
def _sink_rows(quantised: Quantised, layout: Layout, columns: Columns) -> NDArray[np.float32]:
    steps = sizes_of(quantised.side.sink_steps).repeat(vector_widths(layout), 1)
    whole = quantised.values[: steps.size].reshape(steps.shape).astype(np.float32) * steps
    return np.concatenate([whole[:, found.start : found.stop] for found in columns], 1).clip(-_LARGEST, _LARGEST)


def _in_torch(
    quantised: Quantised, profile: Profile, group: int, columns: Columns, device: torch.device
) -> torch.Tensor:
    """`[other tokens, columns]`. The device gets only the components that are not zero throughout, narrowed."""
    (step, side, _), width = quantised, len(profile.spreads(group))
    sizes, tokens = by_class(side.shift_classes)
    classes = np.split(quantised.others, width * np.cumsum(sizes)[:-1])
    symbols = np.concatenate([values.reshape(width, -1) for values in classes], 1)
    live = np.flatnonzero(symbols.any(1))
    narrowest = np.min_scalar_type(min(int(symbols.min(initial=0)), -1 - int(symbols.max(initial=0))))
    integers = uploaded(symbols[live].astype(narrowest), device).T[uploaded(np.argsort(tokens), device)]

    mean, weights = profile.matrices.synthesis(group, device, columns)
    with torch.autocast(device.type, enabled=False):
        differences = integers.float() * uploaded(token_steps(step, side.step_classes), device)[:, None]
        return torch.addmm(mean, side.links.undo(differences), weights[uploaded(live, device)])

"""A cache, and the forms that other programs save it in."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import kvcompress as kvc
from support.caches import random_floats


def plain_cache(tokens=130, heads=4, layers=12, dtype=torch.float16, seed=0, ids=None):
    """More than ten layers, so that alphabetical order is wrong, and more tokens than any model has heads."""
    values = random_floats((layers, 2, heads, tokens, 6), dtype, seed)
    return kvc.KVCache([kvc.Layer({"key": key, "value": value}) for key, value in values], ids)


def pairs_of(*caches):
    """Each tensor is `[batch, heads, tokens, dim]`, with a row for each cache."""
    return tuple(
        tuple(torch.stack([cache.layers[index].tensors[name] for cache in caches]) for name in ("key", "value"))
        for index in caches[0].layers
    )


def stack_of(*caches):
    """`[layers, 2, batch, heads, tokens, dim]`."""
    return torch.stack([torch.stack(pair) for pair in pairs_of(*caches)])


def named(pairs, key, value, change=lambda tensor: tensor):
    return {
        name.format(index): change(tensor).contiguous()
        for index, pair in enumerate(pairs)
        for name, tensor in zip((key, value), pair, strict=True)
    }


def save_as(kind, contents, path):
    """Keeps the path as it is, since formats must be known by their bytes."""
    if kind == "pt":
        torch.save(contents, path)
    elif kind == "safetensors":
        save_file(contents, path)
    else:
        with Path(path).open("wb") as file:
            if kind == "npy":
                np.save(file, np.asarray(contents))
            else:
                save = np.savez_compressed if kind == "packed npz" else np.savez
                save(file, **{name: np.asarray(tensor) for name, tensor in contents.items()})
    return path

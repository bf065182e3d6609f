"""The folder that vLLM's example connector writes for a prompt: a file for each layer."""

from __future__ import annotations

import hashlib
import re
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from kvcompress.core.errors import InputError, MismatchError, UnsupportedError, prefixed
from kvcompress.dumps.files import Described, DumpFile, SafetensorsFile
from kvcompress.dumps.hints import DumpHints, ModelShape
from kvcompress.dumps.layout import VERSION, Metadata
from kvcompress.dumps.names import ROLES

if TYPE_CHECKING:
    import torch

_LAYER_FILE = re.compile(r"[a-z_.]+\.([0-9]{1,4})\.[a-z_.]*attn\.safetensors")
_TENSOR = "kv_cache"
# Keys and values differ in size by at least this, in the logarithm of their mean square.
_CLEAR_CONTRAST = 0.2
_SAMPLED_TOKENS = 1024


def is_layer_file(path: Path) -> bool:
    return bool(_LAYER_FILE.fullmatch(path.name)) and list(SafetensorsFile(path).tensors) == [_TENSOR]


def is_prompt_folder(path: Path) -> bool:
    return path.is_dir() and any(map(is_layer_file, path.iterdir()))


class VllmExampleFolder(DumpFile):
    """A layer is `[tokens, heads, key and value]`; in older releases it is `[2, tokens, heads * head_dim]`."""

    format = "vLLM's example connector"
    takes_longer_ids = True

    def __init__(self, folder: Path, hints: DumpHints) -> None:
        numbered = sorted((int(match[1]), p) for p in folder.iterdir() if (match := _LAYER_FILE.fullmatch(p.name)))
        self._files = [SafetensorsFile(path) for _, path in numbered]
        self._block_size, self.notes, self.metadata = hints.block_size, {}, Metadata(VERSION)
        with prefixed(f"{folder}: ", UnsupportedError):
            model = hints.model() if hints.model else None
            count = model.layers if model else numbered[-1][0] + 1
            if [index for index, _ in numbered] != list(range(count)):
                raise InputError(f"it must have one file for each of {count} layers, but has {len(numbered)}")
            kinds = {file.tensors.get(_TENSOR) if len(file.tensors) == 1 else None for file in self._files}
            if len(kinds) > 1 or (kind := kinds.pop()) is None:
                raise InputError(f"its files must each hold one tensor, {_TENSOR}, of one shape")
            if len(kind.shape) != 3 or 0 in kind.shape or kind.shape[2] % 2:
                raise UnsupportedError(f"a layer is {list(kind.shape)}, as for a model with latents, which is not read")
            self._is_stacked = kind.shape[0] == 2  # no block is that short
            self._shape = _shape_of(kind.shape, self._is_stacked, model)
            self._check_backend()
            if hints.token_ids is not None:
                _check_ids(folder, hints.token_ids.reshape(-1), self._shape[1])
        names = [f"layers.{index}.{role}" for index in range(count) for role in ROLES]
        self.tensors = dict.fromkeys(names, Described(kind.dtype, self._shape))

    def get(self, name: str) -> torch.Tensor:
        _, index, role = name.split(".")
        pages, place = self._files[int(index)].get(_TENSOR), ROLES.index(role)
        heads, tokens, width = self._shape
        if self._is_stacked:
            return pages[place].view(tokens, heads, width).transpose(0, 1)
        if not (size := self._block_size):
            return pages.view(tokens, heads, 2, width)[:, :, place].transpose(0, 1)
        # On a CPU, a head's block is its keys as [width, size], and then its values as [size, width].
        blocks = pages.transpose(0, 1).reshape(heads, -1, 2, size * width)[:, :, place]
        return (blocks.view(heads, -1, size, width) if place else blocks.view(heads, -1, width, size).mT).flatten(1, 2)

    def _check_backend(self) -> None:
        tokens = self._shape[1]
        if self._block_size and (self._is_stacked or self._block_size < 0 or tokens % self._block_size):
            raise InputError(f"its {tokens} tokens are not the CPU backend's blocks of {self._block_size}")
        if self._is_stacked:
            return
        contrasts = _contrasts([file.get(_TENSOR)[:_SAMPLED_TOKENS] for file in self._files], tokens)
        found = max(contrasts, key=contrasts.__getitem__)
        if contrasts[found] < _CLEAR_CONTRAST:
            if self._block_size is None:
                raise InputError(
                    "its values do not show which backend wrote it; give --block-size 0 for a GPU's, or the CPU's size"
                )
            return
        if found == (self._block_size or 0):
            return
        if not found:
            raise InputError("a GPU wrote it, and --block-size is only for vLLM's CPU backend")
        raise InputError(
            f"vLLM's CPU backend wrote it, in blocks of {found} tokens. If that did not use AMX or NEON, whose order "
            f"is not read, give --block-size {found}"
        )


def _shape_of(given: tuple[int, ...], is_stacked: bool, model: ModelShape | None) -> tuple[int, int, int]:
    """Heads, tokens and width."""
    if not is_stacked:
        shape = given[1], given[0], given[2] // 2
    elif model:
        shape = given[2] // model.head_dim, given[1], model.head_dim
    else:
        raise InputError("it does not say how a row divides into heads; give --model")
    if model and (shape[::2] != (model.heads[0], model.head_dim) or 2 * prod(shape) != prod(given)):
        raise MismatchError(
            f"a layer is {list(given)}, but the model has {model.heads[0]} KV heads of {model.head_dim}; "
            "under tensor parallelism, the connector's ranks overwrite each other's files"
        )
    return shape


def _contrasts(layers: list[torch.Tensor], tokens: int) -> dict[int, float]:
    """How much keys and values would differ in size: as halves of a row (0), and as halves of a block of each size.

    A GPU's layers are the first and a CPU's the second, and their shapes are the same.
    """
    import torch

    squares = torch.cat([layer.float().unflatten(2, (2, -1)).square().mean(3) for layer in layers], 1)
    sizes = squares.clamp_min(1e-12).log()  # [tokens, heads, 2]
    contrasts = {0: float(sizes.mean(0).diff().abs().mean())}
    for block in range(16, len(sizes) + 1, 16):
        if not tokens % block:
            halves = sizes[: len(sizes) // block * block].reshape(-1, 2, block // 2, *sizes.shape[1:]).mean((0, 2, 4))
            contrasts[block] = float(halves.diff(dim=0).abs().mean())
    return contrasts


def _check_ids(folder: Path, ids: torch.Tensor, tokens: int) -> None:
    """The connector names a folder by the ids of its whole blocks."""
    digest = hashlib.md5(ids[:tokens].long().numpy().tobytes(), usedforsecurity=False).hexdigest()
    if re.fullmatch("[0-9a-f]{32}", name := folder.resolve().name) and name != digest:
        raise MismatchError("its name is not the hash of these token ids, so it is another prompt's, or has images")

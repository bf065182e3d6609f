"""The ranks that share a tensor-parallel model. With one rank, every exchange here is free."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from kvcompress.connectors.transformers.forward import Model
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import UnsupportedError
from kvcompress.core.launch import launched_as
from kvcompress.core.shards import whole_layout

_PATIENCE = timedelta(days=2)


class Ranks(NamedTuple):
    """Every method is collective: all ranks must call it, in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None
    device: torch.device = torch.device("cpu")

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's tensor, all of one shape and dtype, bit for bit."""
        if self.size == 1 or not tensor.numel():
            return [tensor] * self.size
        # As bytes, since backends lack some float types.
        ours = tensor.detach().to(self.device).flatten().contiguous().view(torch.uint8)
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        dist.all_gather(parts, ours, self.group)
        return [part.view(tensor.dtype).view(tensor.shape).to(tensor.device) for part in parts]

    def numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        return [part.tolist() for part in self.gather(torch.tensor(numbers, dtype=torch.int64))]

    def from_rank(self, sender: int, data: bytes) -> bytes:
        """The bytes of one rank."""
        if self.size == 1:
            return data
        size = self.numbers([len(data)])[sender][0]
        buffer = bytearray(data if self.rank == sender else size)
        if not size:
            return b""
        tensor = torch.frombuffer(buffer, dtype=torch.uint8).to(self.device)
        dist.broadcast(tensor, dist.get_global_rank(self.group, sender), self.group)
        return tensor.cpu().numpy().tobytes()

    def barrier(self) -> None:
        self.numbers([0])

    def whole(self, part: KVCache) -> KVCache:
        """Every head of a cache, from each rank's part. What is replicated is taken from this rank."""
        if self.size == 1:
            return part
        layers = {}
        for index, layer in part.layers.items():
            held = part.layout.layers[index]
            copies = self.size * held.heads // max(held.total_heads, 1)
            tensors = {
                name: tensor if copies == self.size else torch.cat(self.gather(tensor)[::copies])
                for name, tensor in layer.tensors.items()
            }
            layers[index] = type(layer)(tensors, layer.states, window=layer.window)
        return KVCache.of(whole_layout(part.layout), layers, part.token_ids)


def launched_ranks() -> Ranks:
    """All of torchrun's processes. They may wait long for each other, as for one that calibrates."""
    if launched_as() is None:
        return Ranks()
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_PATIENCE)
    return Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=_PATIENCE))


def ranks_of(model: Model) -> Ranks:
    mesh = getattr(model, "_device_mesh", None)
    if mesh is None or mesh.size() == 1:
        return Ranks()
    names = mesh.mesh_dim_names or ()
    ours = mesh["tp"] if mesh.ndim > 1 and "tp" in names else mesh
    if ours.ndim > 1 or ours.size() != mesh.size():
        raise UnsupportedError("of the ways to spread a model over ranks, only tensor parallelism alone is supported")
    return Ranks(ours.get_local_rank(), ours.size(), ours.get_group(), model.device)

"""The error between two caches, which arrive in blocks so that neither need be in memory."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from kvcompress.core.cache import CacheSource, KVCache
from kvcompress.core.errors import MismatchError
from kvcompress.core.layout import Layout
from kvcompress.core.tensors import bytes_of

_BLOCK_TOKENS = 256
_BLOCK_LAYERS = 4

_Queues = dict[tuple[int, str], deque[torch.Tensor]]


@dataclass
class Difference:
    """NaN and infinity would swamp the sums, so places where only one side has them are counted instead."""

    squared_error: float = 0.0
    energy: float = 0.0
    max_error: float = 0.0
    non_finite: int = 0
    identical: bool = True

    @property
    def error(self) -> float:
        """The root mean square of the differences over that of the values."""
        return float((self.squared_error / self.energy) ** 0.5) if self.energy else float(self.squared_error > 0)

    def add(self, other: "Difference") -> None:
        self.squared_error += other.squared_error
        self.energy += other.energy
        self.max_error = max(self.max_error, other.max_error)
        self.non_finite += other.non_finite
        self.identical &= other.identical


def total_of(parts: Iterable[Difference]) -> Difference:
    total = Difference()
    for part in parts:
        total.add(part)
    return total


def require_comparable(first: Layout, second: Layout) -> None:
    if difference := second.shape_difference(first):
        raise MismatchError(f"in the second, {difference}")
    if (first.start, first.end) != (second.start, second.end):
        raise MismatchError(f"they hold positions {first.start} to {first.end} and {second.start} to {second.end}")
    for index in first.layers.keys() & second.layers.keys():
        if (ours := first.layers[index].tokens) != (theirs := second.layers[index].tokens):
            raise MismatchError(f"their layer {index} holds {ours} and {theirs} tokens")


def blocks_of(source: CacheSource) -> Iterator[KVCache]:
    """Earliest positions first, as in a `.kvc` file."""
    layout, indices = source.layout, list(source.layout.layers)
    first = min((layout.positions(index).start for index in indices), default=layout.end)
    for start in range(first, layout.end, _BLOCK_TOKENS) or [first]:
        end = min(start + _BLOCK_TOKENS, layout.end)
        for at in range(0, len(indices), _BLOCK_LAYERS):
            yield source.read(layout.select(layers=indices[at : at + _BLOCK_LAYERS], start=start, end=end))


def differences(reference: Iterable[KVCache], other: Iterable[KVCache]) -> dict[tuple[int, str], Difference]:
    """By layer and tensor. The two may be cut differently, but each must bring a layer's positions in order."""
    found: dict[tuple[int, str], Difference] = defaultdict(Difference)
    streams = {0: iter(reference), 1: iter(other)}
    waiting: tuple[_Queues, _Queues] = (defaultdict(deque), defaultdict(deque))
    taken = [0, 0]
    while streams:
        side = min(streams, key=taken.__getitem__)  # the one that is behind, so that little waits for its match
        if (block := next(streams[side], None)) is None:
            del streams[side]
            continue
        for key, tensor in _runs(block):
            taken[side] += tensor.numel()
            waiting[side][key].append(tensor)
            queues = waiting[0][key], waiting[1][key]
            while all(queues):
                tokens = min(queue[0].shape[1] for queue in queues)
                found[key].add(_between(*(_take(queue, tokens) for queue in queues)))
    return dict(sorted(found.items()))


def _runs(block: KVCache) -> Iterator[tuple[tuple[int, str], torch.Tensor]]:
    """Each as `[heads, tokens, width]`, a state being one token."""
    for index, layer in block.layers.items():
        yield from (((index, name), tensor) for name, tensor in layer.tensors.items() if tensor.numel())
        yield from (((index, f"state.{name}"), state.reshape(1, 1, -1)) for name, state in layer.states.items())


def _take(queue: deque[torch.Tensor], tokens: int) -> torch.Tensor:
    run = queue.popleft()
    if tokens < run.shape[1]:
        queue.appendleft(run[:, tokens:])
    return run[:, :tokens]


def _between(reference: torch.Tensor, other: torch.Tensor) -> Difference:
    identical = reference.dtype == other.dtype and bytes_of(reference) == bytes_of(other)
    ours, theirs = reference.double(), other.double()
    errors, non_finite = ours - theirs, 0
    if not (finite := errors.isfinite()).all():
        non_finite = int((~finite & (ours != theirs) & ~(ours.isnan() & theirs.isnan())).sum())
        errors, ours = errors.where(finite, 0), ours.where(finite, 0)
    largest = float(errors.abs().max())
    return Difference(float(errors.square().sum()), float(ours.square().sum()), largest, non_finite, identical)

"""Which of vLLM's blocks hold lossy values. Its prefix cache hands them to later requests, with no load of ours."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# For each cache group, a request's `KVCacheBlock`s.
Held = Sequence[Sequence[Any]]


class LossyBlocks:
    """A block's mark is set anew whenever it is written, so none need be cleared when it is freed."""

    def __init__(self, block_sizes: Sequence[int]) -> None:
        self._sizes = block_sizes
        self.marked: set[int] = set()

    def any_in(self, held: Held, positions: range) -> bool:
        return bool(self.marked) and not self.marked.isdisjoint(self._ids(held, positions))

    def note_written(self, held: Held, positions: range, lossy: bool) -> None:
        if lossy:
            self.marked.update(self._ids(held, positions))
        elif self.marked:
            self.marked.difference_update(self._ids(held, positions))

    def note_copied(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            (self.marked.add if source in self.marked else self.marked.discard)(target)

    def _ids(self, held: Held, positions: range) -> Iterator[int]:
        for blocks, size in zip(held, self._sizes, strict=True) if positions else ():
            ours = blocks[positions.start // size : -(-positions.stop // size)]
            yield from (block.block_id for block in ours if not block.is_null)

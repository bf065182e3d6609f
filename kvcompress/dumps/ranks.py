"""Joins tensor-parallel ranks' dumps that do not say which heads they hold, by the numbers in their names."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from kvcompress.core.errors import InputError, MismatchError, UsageError
from kvcompress.core.files import PathLike
from kvcompress.core.shards import JoinedShards
from kvcompress.core.tensors import bytes_of
from kvcompress.dumps.hints import DumpHints
from kvcompress.dumps.reader import Dump


def natural_order(path: PathLike) -> list[int | str]:
    """A key that puts `rank2` before `rank10`. Text and numbers alternate in it."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", str(Path(path).absolute())))]


def joined_by_order(dumps: Sequence[Dump], hints: DumpHints) -> JoinedShards:
    """Sets each dump's heads to those of its rank."""
    dumps, ranks = sorted(dumps, key=lambda dump: natural_order(dump.path)), len(dumps)
    _check_numbers([dump.path for dump in dumps])
    if not hints.model and _are_replicas(*dumps[:2]):
        raise InputError(
            f"{dumps[0].path} and {dumps[1].path} hold the same values, as where ranks outnumber KV heads; "
            "give --model, so that each head is kept once"
        )
    for rank, dump in enumerate(dumps):
        layers = {}
        for index, layer in dump.layout.layers.items():
            if layer.states:
                raise InputError(f"{dump.path} holds state, and only metadata can say how ranks share that")
            total = hints.model().total_heads(layer.heads, ranks) if hints.model else layer.heads * ranks
            if total is None:
                raise MismatchError(f"{ranks} shards like {dump.path}, of {layer.heads} heads, are not the model's")
            layers[index] = replace(layer, first_head=rank * total // ranks, total_heads=total)
        dump.layout = replace(dump.layout, layers=layers)
    return JoinedShards({str(dump.path): dump for dump in dumps})


def _check_numbers(paths: Sequence[PathLike]) -> None:
    """The names must be alike but for a number that counts the ranks, from 0 or 1."""
    if len(paths) < 2:
        raise UsageError(f"--shards needs the files of all ranks, or their folder, but there is only {paths[0]}")
    named = [(path, natural_order(path)) for path in paths]
    for number, ((earlier, ours), (later, theirs)) in enumerate(pairwise(named)):
        if ours == theirs:
            raise InputError(f"a shard is doubled: {earlier} and {later} have the same number")
        if ours[::2] != theirs[::2]:
            raise InputError(f"{earlier} and {later} differ in more than a number, so their order as ranks is unknown")
        before, after = next((int(a), int(b)) for a, b in zip(ours, theirs, strict=True) if a != b)
        if after != before + 1:
            raise InputError(f"a shard is missing between {earlier} and {later}")
        if not number and before > 1:
            raise InputError(f"a shard is missing before {earlier}")
    if (total := re.search(r"[-_.0-9]of[-_]?([0-9]+)", Path(paths[0]).name)) and int(total[1]) != len(paths):
        raise InputError(f"{paths[0]} is one of {int(total[1])} shards, but there are {len(paths)}")


def _are_replicas(first: Dump, second: Dump) -> bool:
    layout = first.layout
    if layout != second.layout or not layout.nbytes or any(layer.heads > 1 for layer in layout.layers.values()):
        return False
    last = layout.select(start=layout.end - 1)
    pairs = zip(first.read(last).parts(), second.read(last).parts(), strict=True)
    return all(bytes_of(ours) == bytes_of(theirs) for ours, theirs in pairs)

"""Finds the caches in some dumps: shards are joined, and batches are split."""

from collections.abc import Sequence
from pathlib import Path

from kvcompress.core.cache import CacheSource
from kvcompress.core.errors import InputError, UsageError
from kvcompress.core.layout import span
from kvcompress.core.shards import JoinedShards, missing_parts, origin_of
from kvcompress.dumps.formats import SUFFIXES, is_listed_dump
from kvcompress.dumps.hints import DumpHints
from kvcompress.dumps.index import DumpIndex
from kvcompress.dumps.programs.vllm_example import is_prompt_folder
from kvcompress.dumps.ranks import joined_by_order, natural_order
from kvcompress.dumps.reader import Dump

Named = tuple[Path, CacheSource]


def dump_paths(inputs: Sequence[Path]) -> list[Path]:
    """A folder stands for its dumps, unless it is one."""
    return [path for given in inputs for path in (_dumps_in(given) if given.is_dir() else [given])]


def _dumps_in(folder: Path) -> list[Path]:
    if is_prompt_folder(folder):
        return [folder]
    found = [path for path in folder.iterdir() if not path.name.startswith(".") and is_listed_dump(path)]
    if not found:
        raise InputError(
            f"the folder {folder} holds no dumps: no file ends in {', '.join(SUFFIXES)} or is one of llama.cpp's"
        )
    return sorted(found, key=natural_order)


def find_caches(paths: Sequence[Path], hints: DumpHints, lone_shard: bool = False) -> list[Named]:
    """Each cache, with a path that names it: its folder for joined shards, and `STEM-row-N` for a row of a batch.

    With `lone_shard`, a shard is a cache by itself.
    """
    indices = [DumpIndex(path, hints, len(paths) if hints.shards else 1) for path in paths]
    caches: list[Named] = []
    if hints.shards and not any(map(_is_shard, indices)):
        if len({index.rows for index in indices}) > 1:
            raise InputError("the shards differ in the size of their batch")
        for row in _rows(indices[0], hints):
            joined = joined_by_order([Dump(index, hints, row) for index in indices], hints)
            caches.append((_row_name(paths[0].resolve().parent, row, indices[0].rows), joined))
    else:
        shards = []
        for path, index in zip(paths, indices, strict=True):
            if (_is_shard(index) and not lone_shard) or hints.shards:
                shards.append(Dump(index, hints))
            else:
                caches += [(_row_name(path, r, index.rows), Dump(index, hints, r)) for r in _rows(index, hints)]
        caches += _joined_by_metadata(shards)
    if hints.token_ids is not None and len(caches) > (len(hints.token_ids) if hints.token_ids.ndim > 1 else 1):
        raise UsageError(
            f"there are {len(caches)} caches, but --token-ids does not give a list for each row of a batch"
        )
    return caches


def only_cache(caches: Sequence[Named], name: object) -> CacheSource:
    if len(caches) > 1:
        raise InputError(
            f"{name} holds {len(caches)} caches; give one, with --row for a batch, or join rank files with --shards"
        )
    return caches[0][1]


def _rows(index: DumpIndex, hints: DumpHints) -> Sequence[int]:
    return range(index.rows) if hints.row is None or index.rows == 1 else [hints.row]


def _row_name(path: Path, row: int, rows: int) -> Path:
    return path.parent / f"{path.stem}-row-{row}{path.suffix}" if rows > 1 else path


def _is_shard(index: DumpIndex) -> bool:
    return index.place is not None or missing_parts([index.layout]) is not None


def _joined_by_metadata(shards: list[Dump]) -> list[Named]:
    sets: dict[object, list[Dump]] = {}
    for dump in shards:
        sets.setdefault(origin_of(dump), []).append(dump)
    # A shard left over by itself was meant to go with the others, so joining them all names the stranger.
    broken = [dumps for dumps in sets.values() if _lacking_ranks(dumps) or missing_parts([d.layout for d in dumps])]
    if broken and len(sets) > 1 and min(map(len, broken)) == 1:
        JoinedShards({str(dump.path): dump for dump in shards})
    return [(Path(dumps[0].path).resolve().parent, _joined(dumps)) for dumps in sets.values()]


def _lacking_ranks(dumps: list[Dump]) -> list[int]:
    places = [dump.place for dump in dumps if dump.place]
    return sorted(set(range(max((place.total for place in places), default=0))) - {place.number for place in places})


def _joined(dumps: list[Dump]) -> JoinedShards:
    seen: dict[object, Dump] = {}
    for dump in dumps:
        if (twin := seen.setdefault(dump.place or Path(dump.path).resolve(), dump)) is not dump:
            raise InputError(f"a shard is doubled: {twin.path} and {dump.path} are the same part of one cache")
    if lacking := _lacking_ranks(dumps):
        held = missing_parts([dump.layout for dump in dumps])
        raise InputError(
            f"a shard is missing: beside {dumps[0].path} there is none from rank {span(lacking)}"
            + (f", which has {held}" if held else "")
        )
    return JoinedShards({str(dump.path): dump for dump in dumps})

"""Which output each input gets, and which files may be written."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from kvcompress.core.errors import InputError, UsageError
from kvcompress.core.files import read_text
from kvcompress.core.progress import log
from kvcompress.dumps.formats import SUFFIXES, warn_if_misnamed

_READ_FROM_FOLDERS = (*SUFFIXES, ".bin", ".json", ".model", ".jinja", ".txt")


def output_paths(inputs: Sequence[Path], output: Path, suffix: str) -> list[Path]:
    """With one input, `output` is a file; with several, a folder in which each keeps its stem."""
    if len(inputs) == 1:
        return [output]
    if output.exists() and not output.is_dir():
        raise UsageError(f"with several inputs the output is a folder, but {output} is a file")
    by_stem: dict[str, Path] = {}
    for path in inputs:
        if path.stem in by_stem:
            raise UsageError(
                f"{by_stem[path.stem]} and {path} would both be written to {output / (path.stem + suffix)}"
            )
        by_stem[path.stem] = path
    return [output / (stem + suffix) for stem in by_stem]


def warn_of_name(output: Path, count: int, suffix: str) -> None:
    """For the output of `output_paths`."""
    if count == 1:
        warn_if_misnamed(output, suffix)
    elif output.suffix in (".kvc", *SUFFIXES):
        hint = " Rank files without our metadata are joined only with --shards." * (suffix == ".kvc")
        log.warning("There are %d caches, so %s is a folder.%s", count, output, hint)


def shard_paths(folder: Path, count: int, suffix: str = ".safetensors") -> list[Path]:
    """Names that sort in rank order."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"the output is a folder of one dump for each rank, but {folder} is a file")
    paths = [folder / f"rank-{number:05}-of-{count:05}{suffix}" for number in range(count)]
    if stale := sorted({path for path in folder.glob("rank-*-of-*") if path.suffix in SUFFIXES} - set(paths)):
        raise UsageError(
            f"{folder} holds shards of another size or format, such as {stale[0].name}; choose another folder"
        )
    return paths


def check_outputs(inputs: Iterable[Path | str | None], outputs: Iterable[Path | None], force: bool) -> None:
    """No output may be an input, nor exist without `force`.

    A folder, such as a model's or a set of shards, stands for the weights, dumps and configs in it.
    """
    given = [Path(path) for path in inputs if path]
    inside = [file for path in given if path.is_dir() for file in path.iterdir() if file.suffix in _READ_FROM_FOLDERS]
    read = {_identity(path) for path in (*given, *inside) if path.is_file()}
    existing = [path for path in outputs if path is not None and path.resolve().is_file()]
    for path in existing:
        if _identity(path.resolve()) in read:
            raise UsageError(f"the output {path} is also an input")
    if existing and not force:
        raise UsageError(f"the output {existing[0]} exists; give --force to replace it")


def _identity(path: Path) -> tuple[int, int]:
    """Equal through links, and where names ignore case."""
    status = path.stat()
    return status.st_dev, status.st_ino


def read_nonempty_text(path: Path) -> str:
    if not (text := read_text(path)):
        raise InputError(f"{path} is empty")
    return text

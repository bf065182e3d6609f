"""Which output each input gets."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from kvcompress.core.errors import InputError, UsageError
from kvcompress.core.files import read_text

_READ_FROM_FOLDERS = (".safetensors", ".bin", ".json")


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


def shard_paths(folder: Path, count: int) -> list[Path]:
    """Names that sort in rank order."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"the output is a folder of one dump for each rank, but {folder} is a file")
    paths = [folder / f"rank-{number:05}-of-{count:05}.safetensors" for number in range(count)]
    if stale := sorted(set(folder.glob("rank-*-of-*.safetensors")) - set(paths)):
        raise UsageError(f"{folder} holds shards of another size, such as {stale[0].name}; choose another folder")
    return paths


def protect_inputs(inputs: Iterable[Path | str | None], outputs: Iterable[Path | None]) -> None:
    """A folder, such as a model's or a set of shards, stands for the weights, dumps and configs in it."""
    given = [Path(path) for path in inputs if path is not None]
    inside = [file for path in given if path.is_dir() for file in path.iterdir() if file.suffix in _READ_FROM_FOLDERS]
    read = {path.resolve() for path in (*given, *inside)}
    for path in outputs:
        if path is not None and path.resolve() in read:
            raise UsageError(f"the output {path} is also an input")


def read_nonempty_text(path: Path) -> str:
    if not (text := read_text(path)):
        raise InputError(f"{path} is empty")
    return text

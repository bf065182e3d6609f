"""Tells the formats of dumps apart by their first bytes, whatever the files' names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from kvcompress.core.errors import InputError, UnsupportedError, UsageError
from kvcompress.core.files import PathLike, local_path, require_file
from kvcompress.core.progress import log
from kvcompress.dumps.archives import open_archive
from kvcompress.dumps.files import DumpFile, SafetensorsFile
from kvcompress.dumps.hints import DumpHints, Target

if TYPE_CHECKING:
    from kvcompress.core.cache import KVCache

SUFFIXES = (".safetensors", ".pt", ".pth", ".npz", ".npy")
CONTAINER_TAG = b"\x89KVC"
# The other programs' formats that are written, with their files' usual endings.
WRITTEN = {"pt": ".pt", "llama.cpp": ".bin", "mlx": ".safetensors"}

_MAGIC = {b"PK\3\4": "zip", b"PK\5\6": "zip", b"\x93NUMPY": "npy", b"qsgg": "llama.cpp", b"nsgg": "llama.cpp"}
_MAGIC |= {bytes([0x80, protocol]): "pickle" for protocol in range(2, 6)}
_UNREAD = {
    b"GGUF": "a GGUF file, which holds a model and not a cache",
    b"\x89HDF": "an HDF5 file; save its arrays with NumPy",
    b"PAR1": "a Parquet table",
    b"SQLite f": "an SQLite database",
    b"version h": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
    b"\x1f\x8b\x08": "packed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it first",
    b"\xfd7zXZ": "packed with xz; unpack it first",
    b"BZh": "packed with bzip2; unpack it first",
    b"7z\xbc\xaf": "a 7z archive; unpack it first",
}


def warn_if_misnamed(output: PathLike, suffix: str) -> None:
    """We know files by their contents, but other programs and people do not."""
    if (given := Path(output).suffix.replace(".pth", ".pt")) != suffix and given in (".kvc", *SUFFIXES):
        log.warning("%s is written as a %s file, whatever its name says.", output, suffix)


def is_container(path: PathLike) -> bool:
    if local_path(path).is_dir():
        return False
    with Path(path).open("rb") as file:
        return file.read(len(CONTAINER_TAG)) == CONTAINER_TAG


def foreign_format(path: PathLike) -> str | None:
    """`zip`, `npy`, `pickle`, `llama.cpp` or `folder`, if it is one of those. Other known kinds are refused."""
    if local_path(path).is_dir():
        return "folder"
    opening = _opening(path)
    if known := next((what for magic, what in _UNREAD.items() if opening.startswith(magic)), None):
        raise UnsupportedError(f"{path} is {known}")
    return next((name for magic, name in _MAGIC.items() if opening.startswith(magic)), None)


def _opening(path: PathLike) -> bytes:
    with require_file(path).open("rb") as file:
        opening = file.read(9)
    return (
        b"" if opening[5:] == b"\0\0\0{" else opening
    )  # safetensors begins with a length, which may look like anything


def is_listed_dump(path: Path) -> bool:
    """Whether its folder stands for it. llama.cpp's files have no usual ending."""
    from kvcompress.dumps.programs.vllm_example import is_prompt_folder

    if path.suffix in SUFFIXES or not os.access(path, os.R_OK):
        return path.suffix in SUFFIXES
    return _MAGIC.get(_opening(path)[:4]) == "llama.cpp" if path.is_file() else is_prompt_folder(path)


def open_dump_file(path: PathLike, hints: DumpHints) -> DumpFile:
    from kvcompress.dumps.programs import llama_cpp, mlx, numpy_files, vllm_example

    if is_container(path):
        raise InputError(
            f"{path} is compressed already; `kvcompress decompress` turns it into a dump, and `load` reads it"
        )
    if (kind := foreign_format(path)) is None:
        file = SafetensorsFile(path)
        if vllm_example.is_layer_file(Path(path)):
            raise InputError(f"{path} is one layer from vLLM's example connector; give its folder")
        return mlx.MlxFile(path, file) if mlx.is_prompt_cache(file) else file
    if kind == "folder":
        return vllm_example.VllmExampleFolder(Path(path), hints)
    if kind == "llama.cpp":
        return llama_cpp.LlamaCppFile(path, hints)
    if kind == "zip":
        with open_archive(path) as archive:
            kind = "pt" if any(name.endswith("/data.pkl") for name in archive.namelist()) else "npz"
    if kind in ("npy", "npz"):
        return numpy_files.NpyFile(path) if kind == "npy" else numpy_files.NpzFile(path)

    from kvcompress.dumps.programs.torch_files import TorchFile, bare_pickle_error

    if kind == "pickle":
        raise bare_pickle_error(path)
    return TorchFile(path, hints)


def write_dump_file(file: BinaryIO, cache: KVCache, format: str, target: Target) -> None:
    """In one of the formats in `WRITTEN`."""
    from kvcompress.core.shards import missing_parts
    from kvcompress.dumps.programs import llama_cpp, mlx, torch_files

    kinds = {kind.format: kind for kind in (torch_files.TorchFile, llama_cpp.LlamaCppFile, mlx.MlxFile)}
    if format not in kinds:
        raise UsageError(f"unknown format {format!r}; choose from safetensors, {', '.join(kinds)}")
    if format != "llama.cpp":
        target.require_plain()
    if format != "pt" and (missing := missing_parts([cache.layout])):
        raise InputError(f"the cache is one shard, and {missing} are missing; join the shards first")
    cache = cache.to_device("cpu")
    kinds[format].write(file, cache.to_dtype(target.dtype) if target.dtype else cache, target)

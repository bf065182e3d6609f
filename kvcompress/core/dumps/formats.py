"""Tells the formats of dumps apart by their first bytes, whatever the files' names."""

from kvcompress.core.dumps.archives import open_archive
from kvcompress.core.dumps.files import DumpFile, SafetensorsFile
from kvcompress.core.files import PathLike, require_file

SUFFIXES = (".safetensors", ".pt", ".pth", ".npz", ".npy")

_MAGIC = {b"PK\3\4": "zip", b"PK\5\6": "zip", b"\x93NUMPY": "npy"}
_MAGIC |= {bytes([0x80, protocol]): "pickle" for protocol in range(2, 6)}


def foreign_format(path: PathLike) -> str | None:
    """`zip`, `npy` or `pickle`, if the file is one of those."""
    with require_file(path).open("rb") as file:
        opening = file.read(9)
    if opening[5:] == b"\0\0\0{":  # safetensors begins with a length, whose low bytes may look like anything
        return None
    return next((name for magic, name in _MAGIC.items() if opening.startswith(magic)), None)


def open_dump_file(path: PathLike) -> DumpFile:
    if (kind := foreign_format(path)) is None:
        return SafetensorsFile(path)
    if kind == "zip":
        with open_archive(path) as archive:
            kind = "pt" if any(name.endswith("/data.pkl") for name in archive.namelist()) else "npz"
    if kind in ("npy", "npz"):
        from kvcompress.core.dumps.numpy_files import NpyFile, NpzFile

        return NpyFile(path) if kind == "npy" else NpzFile(path)

    from kvcompress.core.dumps.torch_files import TorchFile, bare_pickle_error

    if kind == "pickle":
        raise bare_pickle_error(path)
    return TorchFile(path)

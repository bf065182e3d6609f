"""Opens safetensors files, with our errors in place of the library's."""

import hashlib
import json
from typing import Any, TypeVar

import msgspec
from safetensors import SafetensorError, safe_open

from kvcompress.core.errors import FormatError, UnsupportedError
from kvcompress.core.files import PathLike, require_file

Header = TypeVar("Header")

_CHUNK_BYTES = 2**20


class _Versioned(msgspec.Struct):
    version: int


def open_tensors(path: PathLike, kind: str, framework: str = "numpy") -> Any:
    """`kind` says what the file should be, for messages. With the default framework, torch is not imported."""
    try:
        return safe_open(require_file(path), framework)
    except SafetensorError as error:
        raise FormatError(f"{path} is not a {kind}, or is damaged or cut short ({error})") from None


def digest_of_tensors(path: PathLike, opening: bytes) -> str:
    """The SHA-256 of `opening`, then of each tensor's name and bytes by name, in a file known to be sound."""
    digest = hashlib.sha256(opening)
    with require_file(path).open("rb") as file:  # the library gives bfloat16 only through torch
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name in sorted(header.keys() - {"__metadata__"}):
            digest.update(name.encode())
            start, end = header[name]["data_offsets"]
            file.seek(data_start + start)
            for at in range(start, end, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, end - at)))
    return digest.hexdigest()


def parse_header(text: str, header_type: type[Header], newest_version: int, path: PathLike) -> Header:
    """Reads the JSON that we keep in a file's metadata."""
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version > newest_version:
            raise newer_version(str(path), version, newest_version)
        return msgspec.json.decode(text, type=header_type)
    except msgspec.DecodeError as error:
        raise FormatError(f"the metadata of {path} is damaged ({error})") from None


def newer_version(what: str, version: int, newest: int) -> UnsupportedError:
    return UnsupportedError(
        f"{what} has format version {version}, but this kvcompress reads up to version {newest}; upgrade kvcompress"
    )

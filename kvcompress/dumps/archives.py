"""Zip archives, which `.pt` and `.npz` files are, opened only if their sizes can be believed."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvcompress.core.errors import FormatError
from kvcompress.core.files import PathLike

# Deflate shrinks a real cache at most about four times, even one of 8-bit values held in float32.
_MOST_GROWTH = 20
_HARMLESS_BYTES = 2**24
_CHUNK_BYTES = 2**20


def require_plausible_size(path: PathLike, declared: int) -> None:
    size = Path(path).stat().st_size
    if declared > max(_MOST_GROWTH * size, _HARMLESS_BYTES):
        raise FormatError(
            f"{path} declares {declared:,} bytes, more than its {size:,} can hold of a cache; "
            "if it is sound, save it again uncompressed, with a copy of each tensor"
        )


@contextmanager
def open_archive(path: PathLike) -> Iterator[zipfile.ZipFile]:
    """Damage that is found while it is open becomes a `FormatError` too."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_members(path, archive.infolist())
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError, NotImplementedError) as error:
        raise FormatError(f"{path} is damaged or cut short ({error})") from None


def _check_members(path: PathLike, members: list[zipfile.ZipInfo]) -> None:
    require_plausible_size(path, sum(member.file_size for member in members))
    if len({member.filename for member in members}) < len(members):
        raise FormatError(f"{path} holds two entries of one name")
    size = Path(path).stat().st_size
    for member in members:
        # Python unpacks other methods without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise FormatError(f"{path} is encrypted, or packed as neither torch nor NumPy would; unpack it first")
        stored = member.compress_type == zipfile.ZIP_STORED
        if not 0 <= member.header_offset <= size - (member.file_size if stored else member.compress_size):
            raise FormatError(f"{path} declares more bytes for {member.filename} than it holds")


def verify_archive(path: PathLike) -> bool:
    """Returns whether it has checksums: torch can be told to write zeros in their place."""
    with open_archive(path) as archive:
        checked = [member for member in archive.infolist() if member.CRC]
        for member in checked:
            with archive.open(member) as file:
                while file.read(_CHUNK_BYTES):
                    pass
    return bool(checked)

"""Each context's outcome, written as soon as it is known, so that a run can go on where it stopped."""

import hashlib
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from kvcompress.core.files import PathLike
from kvcompress.eval.results import Outcome


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, enc_hook=str, order="deterministic")).hexdigest()[:32]


class Journal:
    """Kept in `folder/progress/`, apart for each `fingerprint` of the settings. With no folder, nothing is kept."""

    def __init__(self, folder: PathLike | None, fingerprint: str) -> None:
        self._folder = None if folder is None else Path(folder, "progress", fingerprint)
        self._name = f"{secrets.token_hex(8)}.jsonl"  # each process has a file of its own

    def contents(self) -> bytes:
        files = sorted(self._folder.glob("*.jsonl")) if self._folder else ()
        return b"\n".join(file.read_bytes() for file in files)

    def add(self, outcome: Outcome) -> None:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / self._name).open("ab") as file:
                file.write(pack_outcomes([outcome]))


def pack_outcomes(outcomes: Iterable[Outcome]) -> bytes:
    texts = map(msgspec.json.encode, outcomes)
    return b"".join(b'["%s",%s]\n' % (xxhash.xxh3_64_hexdigest(text).encode(), text) for text in texts)


def read_outcomes(data: bytes) -> dict[str, Outcome]:
    """By key. A line that was cut short or damaged is work to do again."""
    outcomes = {}
    for line in data.split(b"\n"):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            checksum, text = msgspec.json.decode(line, type=tuple[str, msgspec.Raw])
            if checksum == xxhash.xxh3_64_hexdigest(bytes(text)):
                outcome = msgspec.json.decode(text, type=Outcome)
                outcomes[outcome.key] = outcome
    return outcomes

"""Token ids that come apart from their cache."""

import json
import re

import torch

from kvcompress.core.cache import as_token_ids
from kvcompress.core.errors import InputError, MismatchError, prefixed
from kvcompress.core.files import PathLike, read_text, require_file
from kvcompress.dumps.formats import foreign_format, open_dump_file
from kvcompress.dumps.hints import DumpHints
from kvcompress.dumps.names import ID_NAMES


def read_token_ids(path: PathLike) -> torch.Tensor:
    """`[tokens]` or `[batch, tokens]`, from JSON, from numbers in text, or from a file of tensors."""
    if require_file(path).suffix == ".safetensors" or foreign_format(path):
        file = open_dump_file(path, DumpHints())
        names = [name for name in ID_NAMES if name in file.tensors] or list(file.tensors)
        if len(names) != 1:
            raise InputError(f"{path} must hold one tensor, or one named token_ids")
        return file.get(names[0]).clone()
    text = read_text(path).strip()
    with prefixed(f"{path}: "):
        return as_id_rows(_from_json(text) if text.startswith(("[", "{")) else _from_numbers(text))


def _from_json(text: str) -> object:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error})") from None
    if not isinstance(found, dict):
        return found
    if not (names := [name for name in ID_NAMES if name in found]):
        raise InputError(f"it has none of {', '.join(ID_NAMES)}")
    return found[names[0]]


def _from_numbers(text: str) -> list[int]:
    # Between commas, a space may group thousands and an empty field is a missing id, so neither is passed over.
    lines = [line.strip().rstrip(",;") for line in text.splitlines()]
    split = re.compile("[,;]").split if re.search("[,;]", text) else str.split
    if not (words := [word.strip() for line in lines if line for word in split(line)]):
        raise InputError("it holds no token ids")
    if wrong := [word for word in words if not re.fullmatch(r"[0-9]{1,10}", word)]:
        raise InputError(f"{wrong[0][:40]!r} is not a token id; give whole numbers, between spaces, commas or lines")
    return [int(word) for word in words]


def as_id_rows(ids: object) -> torch.Tensor:
    try:
        return torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise InputError("token ids must be a list of integers, or for a batch such lists of one length") from None


def ids_of_row(ids: torch.Tensor, row: int, rows: int) -> torch.Tensor:
    """`[tokens]`, from `[rows, tokens]` or from the ids of a lone sequence."""
    if rows > 1 and (ids.ndim != 2 or len(ids) != rows):
        raise InputError(f"it holds a batch of {rows}, but the token ids have the shape {list(ids.shape)}")
    return as_token_ids(ids[row] if rows > 1 else ids).clone()


def supplied_ids(
    own: torch.Tensor | None, given: torch.Tensor | None, tokens: int, row: int = 0, rows: int = 1
) -> torch.Tensor | None:
    """A cache's own ids, or else those given for its batch or its row. Where there are both, they must agree."""
    if given is None:
        return own
    ids = ids_of_row(given, row, rows if given.ndim > 1 and len(given) > 1 else 1)
    if len(ids) != tokens:
        raise InputError(f"there are {len(ids)} token ids for {tokens} tokens")
    if own is not None and not own.equal(ids):
        raise MismatchError("it has token ids of its own, which differ from those given")
    return ids

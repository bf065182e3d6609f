"""The files of `torch.save`. Only tensors, plain containers and stand-ins for cache objects are unpickled."""

import os
import pickle
import pickletools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import torch

from kvcompress.core.cache import KVCache
from kvcompress.core.errors import FormatError, InputError, UnsupportedError, prefixed
from kvcompress.core.files import PathLike
from kvcompress.core.layout import LayerLayout, Layout
from kvcompress.dumps.archives import open_archive, require_plausible_size, verify_archive
from kvcompress.dumps.files import Described, DumpFile
from kvcompress.dumps.forms import NOTE_PREFIX
from kvcompress.dumps.hints import DumpHints, Target
from kvcompress.dumps.names import ROLES
from kvcompress.dumps.programs.cache_objects import HELD, READ, Record, contents_of, stand_in

# Fewer than `weights_only` allows, since some of those allocate as much as a file asks for.
_PLAIN = re.compile(
    r"collections\.OrderedDict|torch\._utils\._rebuild_(tensor_v[23]|parameter)|torch\._tensor\._rebuild_from_type_v2"
    r"|torch\.(storage\.UntypedStorage|\w+Storage|Tensor|Size|(b?float|u?int)\d\w*)"
)
_OLD_TORCH_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46"
# A pickle may hold one list many times, or within itself.
_MOST_ITEMS, _DEEPEST = 100_000, 8


class TorchFile(DumpFile):
    """Nested tuples, lists and dicts give names such as `past_key_values.0.1`."""

    format = "pt"

    def __init__(self, path: PathLike, hints: DumpHints) -> None:
        self._path, self.notes, self._verified, self._hints = path, {}, False, hints
        self._values: dict[str, torch.Tensor] = {}
        with open_archive(path) as archive:
            members = archive.infolist()
            pickles = [archive.read(member) for member in members if member.filename.lower().endswith("/data.pkl")]
        classes = [name for pickled in pickles for name in _cache_classes(path, pickled)]
        saved = _load(path, classes, mapped=all(member.compress_type == zipfile.ZIP_STORED for member in members))
        listed = 0
        for count, (name, item) in enumerate(_walk(saved, ())):
            listed += len(item) if isinstance(item, list | tuple) else 0
            if count > _MOST_ITEMS or len(name) > _DEEPEST or listed > _MOST_ITEMS + Path(path).stat().st_size:
                raise FormatError(f"{path} nests or repeats its contents more than any cache does")
            self._add(".".join(name), item)
        self._check_sizes(sum(member.file_size for member in members if "/data/" in member.filename))
        self.tensors = {
            name: Described(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            for name, tensor in self._values.items()
        }

    def _add(self, name: str, item: object) -> None:
        if isinstance(item, Record):
            self._add_cache_object(item)
        elif isinstance(item, torch.Tensor) or _is_integers(item):
            if name in self._values:
                raise InputError(f"{self._path} holds two tensors named {name!r}")
            self._values[name] = torch.as_tensor(item).detach()
        elif isinstance(item, str | int | torch.dtype):
            self.notes[name] = str(item)
        elif isinstance(item, float):
            raise InputError(
                f"{self._path}: {name!r} is a float, and may scale the values; if it does not, save it as a string"
            )
        elif not isinstance(item, dict | list | tuple | None):
            raise InputError(f"{self._path}: {name!r} is a {type(item).__name__}, for which a cache has no place")

    def _add_cache_object(self, cache: Record) -> None:
        if self.metadata:
            raise InputError(f"{self._path} holds several cache objects; save each in a file of its own")
        with prefixed(f"{self._path}: ", UnsupportedError):
            tensors, self.metadata = contents_of(cache, self._hints)
            if len(batches := {len(tensor) if tensor.ndim > 1 else 0 for tensor in tensors.values()}) > 1:
                raise InputError(f"its tensors differ in the size of their batch: {sorted(batches)}")
        self.batch = batches.pop()
        for name, tensor in tensors.items():
            self._add(name, tensor)

    def _check_sizes(self, held: int) -> None:
        storages = {}
        for name, tensor in self._values.items():
            storage = tensor.untyped_storage()
            if tensor.nbytes > storage.nbytes():
                raise FormatError(
                    f"{self._path} declares {tensor.nbytes:,} bytes for {name!r} but holds {storage.nbytes():,}; "
                    "if that is an expanded view, save its .contiguous()"
                )
            if tensor.is_floating_point():  # the others may come from lists
                storages[storage.data_ptr()] = storage.nbytes()
        if (declared := sum(storages.values())) > held:
            raise FormatError(f"{self._path} declares {declared:,} bytes of tensors but holds {held:,}")
        require_plausible_size(self._path, sum(tensor.nbytes for tensor in self._values.values()))

    def get(self, name: str) -> torch.Tensor:
        if not self._verified:  # torch does not look at its own checksums
            self.verify()
        return self._values[name]

    def verify(self) -> bool:
        has_checksums, self._verified = verify_archive(self._path), True
        return has_checksums

    @staticmethod
    def write(file: BinaryIO, cache: KVCache, target: Target) -> None:
        """As older Transformers code holds a cache: a tuple of `(key, value)`, each `[1, heads, tokens, dim]`."""
        for index in range(cache.layout.num_layers):
            layer = cache.layout.layers.get(index, LayerLayout())
            if layer.states or [tensor.name for tensor in layer.tensors] != ["key", "value"]:
                raise InputError(
                    f"layer {index} holds {layer.describe()}, which is not a (key, value) pair; write safetensors"
                )
        pairs = [[_alone(layer.tensors[name][None]) for name in ROLES] for layer in cache.layers.values()]
        try:
            torch.save(tuple(map(tuple, pairs)), file)
        except RuntimeError as error:
            # After a failed write or a signal, torch fails again as it closes the archive, which hides the cause.
            raise error.__context__ or error from None


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """torch saves all the memory that a view lies in."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def left_out_of_pairs(layout: Layout, has_token_ids: bool) -> list[str]:
    """What a cache has, and pairs have no place for."""
    facts = {
        "the token ids": has_token_ids,
        "the model's identity": layout.model,
        "the mark that it is lossy": layout.lossy,
        f"its first position, {layout.start}": layout.start,
        "its windows": any(layer.window for layer in layout.layers.values()),
        "which heads it holds": any(layer.heads != layer.total_heads for layer in layout.layers.values()),
        "its notes": any(not name.startswith(NOTE_PREFIX) for name in layout.notes),
    }
    return [name for name, held in facts.items() if held]


def _is_integers(item: object) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(type(n) is int and abs(n) < 2**63 for n in item)


def _walk(item: object, name: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    yield name, item
    if isinstance(item, dict | list | tuple) and not _is_integers(item):
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _walk(inner, (*name, str(key) if isinstance(key, str | int) else type(key).__name__))


def _cache_classes(path: PathLike, pickled: bytes) -> list[str]:
    """Raises unless all else that it names is plain."""
    try:
        names = [str(arg).replace(" ", ".") for op, arg, _ in pickletools.genops(pickled) if op.name == "GLOBAL"]
    except ValueError as error:
        raise FormatError(f"{path} is damaged ({error})") from None
    classes = list(filter(READ.fullmatch, names))
    others = [name for name in names if not (_PLAIN.fullmatch(name) or name in classes)]
    if unread := [name for name in others if re.match(r"transformers.*(Cache|Layer)$", name)]:
        raise UnsupportedError(
            f"{path} holds Transformers' {unread[0].rpartition('.')[2]}, which is not read; take the prompt's cache "
            "again with `kvcompress extract`"
        )
    if others := [name for name in others if not (classes and HELD.fullmatch(name))]:
        raise _needs_code(path, f"holds a {others[0]}", _full_load(path), pickled)
    return classes


def _load(path: PathLike, classes: list[str], mapped: bool) -> object:
    stand_ins = torch.serialization.safe_globals([(stand_in(name), name) for name in classes])
    try:
        with warnings.catch_warnings(action="ignore"), stand_ins, Path(path).open("rb") as file:
            mapped = mapped and Path(path).suffix != ".safetensors"  # torch would go by that name
            return torch.load(os.fspath(path) if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        raise _needs_code(path, "needs more than weights_only=True", _full_load(path), b"") from None
    except Exception as error:  # a damaged pickle can raise nearly any type
        raise FormatError(f"{path} is damaged, or declares more than it holds ({error})".replace("\n", " ")) from None


def bare_pickle_error(path: PathLike) -> InputError:
    """For a pickle outside a zip archive, whose sizes cannot be checked before it is loaded."""
    with Path(path).open("rb") as file:
        opening = file.read(4096)
    if _OLD_TORCH_MAGIC in opening[:24]:
        return _needs_code(path, "is in the format of torch before 1.6", _full_load(path), opening)
    return _needs_code(path, "is a pickle", f"pickle.load(open({os.fspath(path)!r}, 'rb'))", opening)


def _full_load(path: PathLike) -> str:
    return f"torch.load({os.fspath(path)!r}, map_location='cpu', weights_only=False)"


def _needs_code(path: PathLike, cause: str, loaded: str, pickled: bytes) -> InputError:
    if b"transformers.modeling_outputs" in pickled:
        loaded += ".past_key_values"
    # That turns NumPy's arrays into tensors. A cache object is read as it is.
    plain = loaded if b"transformers." in pickled else f"torch.utils.data.default_convert({loaded})"
    modules, target = "pickle, torch" if "pickle.load" in loaded else "torch", Path(path).with_suffix(".plain.pt")
    return InputError(
        f"{path} {cause}, and loading that can run code. If you trust the file, convert it in Python: "
        f"import {modules}; torch.save({plain}, {str(target)!r})"
    )

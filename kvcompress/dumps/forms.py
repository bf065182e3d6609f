"""What a cache's notes remember of the engine's file that it came from, so that it can go back byte for byte."""

from typing import TypeVar

import msgspec
from msgspec.structs import replace

from kvcompress.core.errors import FormatError, InputError
from kvcompress.core.layout import Layout

Form = TypeVar("Form")

ENGINES = ("llama.cpp", "mlx")
NOTE_PREFIX = "kvcompress."
# What a file had in slots that no token uses.
UNUSED_NOTE = f"{NOTE_PREFIX}unused"

# Tensors that are not arranged as Transformers has them. No model or profile has a shape with these names.
RAW_NAMES = ("raw_key", "raw_value")

_WHY_RAW = {
    "llama.cpp": "llama.cpp's files do not say how a row divides into heads; give --model when that file is read",
    "mlx": "it has latents, or has dropped tokens to fit --max-kv-size, so it can only go back to mlx-lm as it was",
}


def engine_of(layout: Layout) -> str | None:
    return next((engine for engine in ENGINES if NOTE_PREFIX + engine in layout.notes), None)


def note_of(engine: str, form: msgspec.Struct) -> dict[str, str]:
    return {NOTE_PREFIX + engine: msgspec.json.encode(form).decode()}


def form_in(layout: Layout, engine: str, form_type: type[Form]) -> Form | None:
    note = layout.notes.get(NOTE_PREFIX + engine)
    try:
        return None if note is None else msgspec.json.decode(note, type=form_type)
    except msgspec.DecodeError as error:
        raise FormatError(f"the cache's note on its {engine} file is damaged ({error})") from None


def without_unused(layout: Layout) -> Layout:
    return replace(layout, notes={name: text for name, text in layout.notes.items() if name != UNUSED_NOTE})


def require_arranged(layout: Layout, name: object = "the cache") -> None:
    """For all that needs to know what the values mean."""
    if any(tensor.name in RAW_NAMES for layer in layout.layers.values() for tensor in layer.tensors):
        reason = _WHY_RAW.get(engine_of(layout) or "", "it has an engine's own rows")
        raise InputError(f"{name} can only be kept losslessly: {reason}")

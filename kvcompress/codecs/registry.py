"""The known codecs, and the strings that name one with its settings."""

from __future__ import annotations

import os
import re
import secrets
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from kvcompress.codecs.base import Codec, Settings
from kvcompress.codecs.own_code import load_object, split_reference
from kvcompress.core.errors import UsageError
from kvcompress.core.plugins import Registry
from kvcompress.dumps.forms import require_arranged

if TYPE_CHECKING:
    from kvcompress.codecs.transform.profile_home import ProfileLike
    from kvcompress.core.layout import Layout

DEFAULT_CODEC = "lossless"

_CODECS = Registry[Codec](
    "kvcompress.codecs",
    Codec,
    {
        "none": "kvcompress.codecs.raw:RawCodec",
        "lossless": "kvcompress.codecs.lossless:LosslessCodec",
        "transform": "kvcompress.codecs.transform.codec:TransformCodec",
        "zstd": "kvcompress.codecs.zstd:ZstdCodec",
        "fp8": "kvcompress.codecs.fp8:Fp8Codec",
        "int8": "kvcompress.codecs.integers:Int8Codec",
        "int4": "kvcompress.codecs.integers:Int4Codec",
        "kivi": "kvcompress.codecs.kivi:KiviCodec",
        "turboquant": "kvcompress.codecs.turboquant:TurboQuantCodec",
        "cachegen": "kvcompress.codecs.cachegen:CacheGenCodec",
    },
)
_registered: dict[str, tuple[type[Codec], str]] = {}

OwnCodec = TypeVar("OwnCodec", bound=Codec)
OwnSettings = TypeVar("OwnSettings", bound=Settings)


class CodecSpec(NamedTuple):
    codec_type: type[Codec]
    settings: Settings


def register_codec(codec_type: type[OwnCodec]) -> type[OwnCodec]:
    """Makes a codec of the user's known by its name, so that specs can name it and its files open. Also a decorator."""
    _registered[_checked_name(codec_type, "a codec to register")] = codec_type, secrets.token_hex(8)
    return codec_type


def parse_spec(text: str) -> CodecSpec:
    """Checks `name[:item,...]`, an item being a preset or `key=value`. Needs no profile.

    Stored frames carry such text too, so nothing in it may lead to code that the user did not supply.
    """
    name, colon, items = (part.strip() for part in text.partition(":"))
    codec_type = _CODECS.find(name) or _supplied().get(name, (None, ""))[0]
    if codec_type is None:
        raise UsageError(
            f"unknown codec {name!r}; choose from {', '.join([*_CODECS.names(), *_supplied()])}. For a Codec subclass "
            "of your own, set KVCOMPRESS_CODECS=FILE.py:CLASS, and then call the codec by its `name`"
        )
    return CodecSpec(codec_type, parse_settings(text, items if colon else None, codec_type.settings_type))


def parse_settings(text: str, items: str | None, settings_type: type[OwnSettings]) -> OwnSettings:
    """From the `items` of the spec `text`."""
    options: dict[str, str] = {}
    for item in () if items is None else items.split(","):
        key, value = (part.strip() for part in (item if "=" in item else f"preset={item}").split("=", 1))
        if key not in settings_type.__struct_fields__:
            name = text.removesuffix(f":{items}").strip()
            known = ", ".join(settings_type.__struct_fields__) or "no options"
            raise UsageError(f"codec {text!r}: unknown option {item.strip()!r}; {name} takes {known}")
        if key in options:
            raise UsageError(f"codec {text!r}: {key} is given twice")
        options[key] = value
    try:
        return msgspec.convert(options, settings_type, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise UsageError(f"codec {text!r}: {error}".replace("`$.", "`")) from None


def source_of(codec_type: type[Codec]) -> str:
    """For a codec that the user supplied, something that changes when its code does."""
    return next((source for supplied, source in _supplied().values() if supplied is codec_type), "")


def _supplied() -> dict[str, tuple[type[Codec], str]]:
    found = {}
    for entry in filter(None, map(str.strip, os.environ.get("KVCOMPRESS_CODECS", "").split(","))):
        reference = split_reference(entry)
        if reference is None or reference[2] is not None:
            raise UsageError(f"KVCOMPRESS_CODECS takes FILE.py:CLASS, with commas between several, not {entry!r}")
        codec_type, digest = load_object(*reference[:2])
        found[_checked_name(codec_type, f"{entry} in KVCOMPRESS_CODECS")] = codec_type, digest
    return found | _registered


def _checked_name(codec_type: object, what: str) -> str:
    if not (isinstance(codec_type, type) and issubclass(codec_type, Codec)):
        raise UsageError(f"{what} must be a Codec subclass")
    name = getattr(codec_type, "name", "")
    if not re.fullmatch(r"[\w.-]+", name):
        raise UsageError(f"{what} needs a `name` of letters, digits, dots, dashes and underscores")
    if name in _CODECS.names():
        raise UsageError(f"{what} is named {name!r}, like a codec that exists; give it a `name` of its own")
    return name


def codec_for(layout: Layout, codec: str | Codec = DEFAULT_CODEC, profile: ProfileLike | None = None) -> Codec:
    """The codec that compresses caches like `layout`. If it needs a profile and has none, one is looked for."""
    if isinstance(codec, Codec):
        return codec
    spec = parse_spec(codec)
    if spec.codec_type.lossy:
        require_arranged(layout)
    if not spec.codec_type.needs_profile:
        return spec.codec_type(spec.settings)
    from kvcompress.codecs.transform.profile_home import profile_for_cache

    return spec.codec_type(spec.settings, profile_for_cache(layout, profile))

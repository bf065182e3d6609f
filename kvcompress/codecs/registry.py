"""The known codecs, and the strings that name one with its settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import msgspec

from kvcompress.codecs.base import Codec, Settings
from kvcompress.core.errors import UsageError
from kvcompress.core.plugins import Registry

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


class CodecSpec(NamedTuple):
    codec_type: type[Codec]
    settings: Settings


def parse_spec(text: str) -> CodecSpec:
    """Checks `name[:item,...]`, an item being a preset or `key=value`. Needs no profile."""
    name, colon, items = (part.strip() for part in text.partition(":"))
    codec_type = _CODECS.find(name)
    if codec_type is None:
        raise UsageError(f"unknown codec {name!r}; choose from {', '.join(_CODECS.names())}")

    options: dict[str, str] = {}
    for item in items.split(",") if colon else ():
        key, value = (part.strip() for part in (item if "=" in item else f"preset={item}").split("=", 1))
        if key not in codec_type.settings_type.__struct_fields__:
            known = ", ".join(codec_type.settings_type.__struct_fields__) or "no options"
            raise UsageError(f"codec {text!r}: unknown option {item.strip()!r}; {name} takes {known}")
        if key in options:
            raise UsageError(f"codec {text!r}: {key} is given twice")
        options[key] = value
    try:
        return CodecSpec(codec_type, msgspec.convert(options, codec_type.settings_type, strict=False))
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise UsageError(f"codec {text!r}: {error}".replace("`$.", "`")) from None


def codec_for(layout: Layout, codec: str | Codec = DEFAULT_CODEC, profile: ProfileLike | None = None) -> Codec:
    """The codec that compresses caches like `layout`. If it needs a profile and has none, one is looked for."""
    if isinstance(codec, Codec):
        return codec
    spec = parse_spec(codec)
    if not spec.codec_type.needs_profile:
        return spec.codec_type(spec.settings)
    from kvcompress.codecs.transform.profile_home import profile_for_cache

    return spec.codec_type(spec.settings, profile_for_cache(layout, profile))

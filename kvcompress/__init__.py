"""Compress a language model's KV cache, restore it, and measure what that cost.

Names are imported on first use, so that `import kvcompress` loads neither torch nor Transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvcompress.core.errors import (
    FormatError,
    InputError,
    KVCompressError,
    MismatchError,
    ModelError,
    ProfileError,
    StoreError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from kvcompress.codecs.compression import compress, decompress, load, save
    from kvcompress.codecs.transform.from_dumps import calibrate_from
    from kvcompress.codecs.transform.profile import Profile
    from kvcompress.connectors.transformers.calibration.run import calibrate
    from kvcompress.connectors.transformers.documents import Documents
    from kvcompress.connectors.transformers.extraction import extract, from_transformers, gather
    from kvcompress.connectors.transformers.generation import generate
    from kvcompress.connectors.transformers.identity import identify, set_identity
    from kvcompress.connectors.transformers.injection import inject
    from kvcompress.connectors.transformers.stored import namespace
    from kvcompress.core.cache import KVCache, Layer
    from kvcompress.core.layout import ModelId
    from kvcompress.core.shards import join, shard
    from kvcompress.dumps.io import load_dump, save_dump
    from kvcompress.eval.data import read_questions
    from kvcompress.eval.reading import read_report
    from kvcompress.eval.report import write_report
    from kvcompress.eval.runner import evaluate
    from kvcompress.eval.sweep import sweep
    from kvcompress.eval.verdict import judge
    from kvcompress.storage.index.plan import LoadPlan
    from kvcompress.storage.keys import Namespace
    from kvcompress.storage.store import Store

__all__ = [
    "Documents",
    "FormatError",
    "InputError",
    "KVCache",
    "KVCompressError",
    "Layer",
    "LoadPlan",
    "MismatchError",
    "ModelError",
    "ModelId",
    "Namespace",
    "Profile",
    "ProfileError",
    "Store",
    "StoreError",
    "UnsupportedError",
    "UsageError",
    "calibrate",
    "calibrate_from",
    "compress",
    "decompress",
    "evaluate",
    "extract",
    "from_transformers",
    "gather",
    "generate",
    "identify",
    "inject",
    "join",
    "judge",
    "load",
    "load_dump",
    "namespace",
    "read_questions",
    "read_report",
    "save",
    "save_dump",
    "set_identity",
    "shard",
    "sweep",
    "write_report",
]

_MODULES = {
    "codecs.compression": ("compress", "decompress", "load", "save"),
    "codecs.transform.from_dumps": ("calibrate_from",),
    "codecs.transform.profile": ("Profile",),
    "connectors.transformers.calibration.run": ("calibrate",),
    "connectors.transformers.documents": ("Documents",),
    "connectors.transformers.extraction": ("extract", "from_transformers", "gather"),
    "connectors.transformers.generation": ("generate",),
    "connectors.transformers.identity": ("identify", "set_identity"),
    "connectors.transformers.injection": ("inject",),
    "connectors.transformers.stored": ("namespace",),
    "core.cache": ("KVCache", "Layer"),
    "dumps.io": ("load_dump", "save_dump"),
    "core.layout": ("ModelId",),
    "core.shards": ("join", "shard"),
    "eval.data": ("read_questions",),
    "eval.reading": ("read_report",),
    "eval.report": ("write_report",),
    "eval.sweep": ("sweep",),
    "eval.verdict": ("judge",),
    "eval.runner": ("evaluate",),
    "storage.index.plan": ("LoadPlan",),
    "storage.keys": ("Namespace",),
    "storage.store": ("Store",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

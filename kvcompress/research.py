"""The parts that a new codec is made of, and the tests that it must pass. examples/my_codec.py uses some."""

from kvcompress.codecs.base import Codec, Settings
from kvcompress.codecs.conformance import CodecConformance
from kvcompress.codecs.entropy import EntropyCoder, Runs, frequencies_from, zigzag
from kvcompress.core.layout import Rope
from kvcompress.core.rope import fit_rope, rotate, unrotate

__all__ = [
    "Codec",
    "CodecConformance",
    "EntropyCoder",
    "Rope",
    "Runs",
    "Settings",
    "fit_rope",
    "frequencies_from",
    "rotate",
    "unrotate",
    "zigzag",
]

"""How documents' caches are joined. Needs no Transformers."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict

from kvcompress.codecs.base import Settings


class Joining(Settings, frozen=True):
    """The share of the documents' tokens to `recompute`, and what chooses them.

    `question` takes those that it attends to most (ProphetKV), and `drift` those whose values change most in the second
    layer (CacheBlend). With `shift`, the others are moved by the mean change of the recomputed ones.
    """

    recompute: Annotated[float, Meta(ge=0, le=1)] = 0.2
    by: Literal["question", "drift"] = "question"
    shift: bool = True

    @property
    def spec(self) -> str:
        return "documents:" + ",".join(f"{key}={value}".lower() for key, value in asdict(self).items())

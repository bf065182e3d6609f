"""How to load a model. Needs no torch, so that the command line can describe it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelOptions:
    model: str
    dtype: str | None = None
    cache_dtype: str | None = None
    device: str | None = None
    device_map: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    model_id: str | None = None

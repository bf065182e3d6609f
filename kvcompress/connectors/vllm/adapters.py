"""LoRA adapters are known by their files' contents: a name or path may mean another adapter on another server."""

import hashlib
import threading
from pathlib import Path
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path

from kvcompress.connectors.vllm.settings import log

_Stamp = list[tuple[Path, int, int]]


class Adapters:
    def __init__(self) -> None:
        self._known: dict[int, tuple[_Stamp, str | None]] = {}  # by vLLM's id for the adapter
        self._stamps: dict[tuple[str, str], _Stamp] = {}  # by name and path
        self._folders: dict[str, Path] = {}
        self._lock = threading.Lock()

    def digest(self, lora: Any) -> str | None:
        """`lora` is a `LoRARequest`. None if it cannot be known which weights the workers have for it."""
        with self._lock:
            try:
                stamp = self._stamp(lora.lora_path)
                if lora.lora_int_id not in self._known and stamp:
                    self._known[lora.lora_int_id] = stamp, _digest_of([path for path, _, _ in stamp])
            except OSError:
                stamp = []
            first, digest = self._known.get(lora.lora_int_id, ([], "unread"))
            # Workers keep an adapter by its id, and vLLM's prefix cache knows it by its name and path.
            named = self._stamps.setdefault((lora.lora_name, lora.lora_path), stamp)
            if digest is not None and not (stamp and stamp == first == named):
                cause = "have changed" if first else "cannot be read on the scheduler's host"
                log.warning("Requests for the adapter %s bypass the store: its files %s.", lora.lora_name, cause)
                self._known[lora.lora_int_id] = stamp, None
            return self._known[lora.lora_int_id][1]

    def _stamp(self, name: str) -> _Stamp:
        if name not in self._folders:  # a hub name takes a call to the hub
            self._folders[name] = Path(get_adapter_absolute_path(name))
        files = sorted(self._folders[name].glob("adapter_*"))
        if not any(path.stem == "adapter_model" for path in files):
            return []
        return [(path, path.stat().st_size, path.stat().st_ctime_ns) for path in files]


def _digest_of(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]

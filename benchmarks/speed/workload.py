"""What every group measures on: one model, one text, and that text's real cache."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import kvcompress as kvc
from benchmarks.speed.measuring import Row, Unavailable
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.core.files import read_text

TOKENS = 4096


class Workload(NamedTuple):
    text: Path
    model: str
    given_profile: str | None
    threads: int
    turns: int
    scratch: Path

    @property
    def quick_turns(self) -> int:
        return 4 * self.turns + 1

    def loaded(self, device: str = "cpu") -> Any:
        """The model in the device's fastest dtype, its tokenizer, and the cache's dtype."""
        return _load(self.model, device)

    def ids(self, count: int = TOKENS) -> list[int]:
        from kvcompress.connectors.transformers.loading import load_tokenizer

        ids = load_tokenizer(ModelOptions(self.model))(read_text(self.text)[: 8 * count], verbose=False).input_ids
        if len(ids) < count:
            raise Unavailable(f"{self.text} has fewer than {count} tokens")
        return ids[:count]

    def cache(self) -> "kvc.KVCache":
        if not (path := self.scratch / "cache.safetensors").exists():
            model, _, dtype = self.loaded()
            kvc.save_dump(kvc.extract(model, self.ids(), dtype=dtype), path)
        return kvc.load_dump(path)

    def profile_path(self) -> Path:
        from kvcompress.codecs.transform.profile_home import load_profile
        from kvcompress.connectors.transformers.calibration.run import ensure_profile

        if not (path := self.scratch / "profile.safetensors").exists():
            (load_profile(self.given_profile) if self.given_profile else ensure_profile(*self.loaded()[:2])).save(path)
        return path

    def profile(self) -> "kvc.Profile":
        return kvc.Profile.load(self.profile_path())

    def folder(self) -> Path:
        return Path(mkdtemp(dir=self.scratch))

    @contextmanager
    def redis(self) -> Iterator[Any]:
        from support.servers import Server

        if shutil.which("redis-server") is None:
            raise Unavailable("there is no redis-server")
        server = Server(self.folder())
        try:
            yield server
        finally:
            server.stop()


def run_group(group: str, workload: Workload) -> list[Row]:
    os.dup2(2, 1)  # engines print there, and the table should stand alone
    return list(import_module(f"{__package__}.{group}").measure(workload))


@cache
def _load(model: str, device: str) -> Any:
    from kvcompress.connectors.transformers.loading import load_model

    return load_model(ModelOptions(model, device=device))

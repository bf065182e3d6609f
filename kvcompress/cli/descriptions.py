"""What `inspect` says about each kind of file, as data. Needs no torch."""

from pathlib import Path
from typing import Any

import msgspec

from kvcompress.codecs.container import Container, is_container
from kvcompress.codecs.transform.profile_info import is_profile, read_profile_header
from kvcompress.core.dump_layout import TOKEN_IDS, read_dump_layout
from kvcompress.core.layout import LayerLayout, Layout, span
from kvcompress.core.tensor_file import open_tensors


def describe(path: Path) -> dict[str, Any]:
    found = _container(path) if is_container(path) else _profile(path) if is_profile(path) else _dump(path)
    described: dict[str, Any] = msgspec.to_builtins(found)
    return described


def _container(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        container = Container(file, str(path))
        frames = sum(1 for _ in container.frames())  # verifies every checksum
    return {
        "kind": "kvc",
        **msgspec.structs.asdict(container.representation),
        **_cache(container.layout, container.token_ids is not None),
        "stored_bytes": container.stored_bytes,
        "ratio": container.layout.nbytes / container.stored_bytes,
        "frames": frames,
    }


def _dump(path: Path) -> dict[str, Any]:
    layout, place = read_dump_layout(path)
    with open_tensors(path, "cache dump") as file:
        names = file.keys()
    return {
        "kind": "dump",
        "shard": place and place._asdict(),
        **_cache(layout, TOKEN_IDS in names),
        "stored_bytes": path.stat().st_size,
    }


def _profile(path: Path) -> dict[str, Any]:
    header = read_profile_header(path)
    info = header.info
    return {
        "kind": "profile",
        "id": header.id,
        "model": info.model,
        "created": header.created,
        "stored_bytes": path.stat().st_size,
        "calibration": info.calibration,
        "groups": [span(group) for group in info.groups],
        "rotated_layers": span(info.rotated),
        "curve": info.curve,
    }


def _cache(layout: Layout, has_token_ids: bool) -> dict[str, Any]:
    alike: dict[LayerLayout, list[int]] = {}
    for index, layer in layout.layers.items():
        alike.setdefault(layer, []).append(index)
    layers = [
        {
            "layers": span(indices),
            "holds": layer.describe(),
            "dtype": ", ".join(dict.fromkeys(part.dtype for part in layer.parts)),
            "tokens": layer.tokens,
            "window": layer.window,
        }
        for layer, indices in alike.items()
    ]
    return {
        "model": layout.model,
        "lossy": layout.lossy,
        "tokens": layout.tokens,
        "first_position": layout.start,
        "has_token_ids": has_token_ids,
        "num_layers": layout.num_layers,
        "layers": layers,
        "raw_bytes": layout.nbytes,
    }

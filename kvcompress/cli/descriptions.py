"""What `inspect` says about each kind of file, as data. Needs no torch for our own files."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from kvcompress.codecs.container import Container
from kvcompress.codecs.transform.profile_info import is_profile, read_profile_header, verify_profile
from kvcompress.core.errors import UsageError
from kvcompress.core.layout import LayerLayout, Layout, span
from kvcompress.core.progress import track_bytes
from kvcompress.dumps.formats import foreign_format, is_container
from kvcompress.dumps.forms import NOTE_PREFIX, engine_of
from kvcompress.dumps.hints import DumpHints
from kvcompress.dumps.index import DumpIndex
from kvcompress.dumps.programs.vllm_example import is_prompt_folder


def describe(path: Path, hints: DumpHints, verify: bool) -> dict[str, Any]:
    if is_prompt_folder(path):
        found = _dump(path, hints, verify)
    elif path.is_dir():
        found = _shards(path, hints)
    elif hints.shards:
        raise UsageError(f"--shards needs the folder of all ranks' files, but {path} is not a folder")
    elif is_container(path):
        found = _container(path, verify)
    elif not foreign_format(path) and is_profile(path):
        found = _profile(path, verify)
    else:
        found = _dump(path, hints, verify)
    described: dict[str, Any] = msgspec.to_builtins(found)
    return described


def _container(path: Path, verify: bool) -> dict[str, Any]:
    with path.open("rb") as file:
        container = Container(file, str(path))
        layout = container.layout
        return {
            "kind": "kvc",
            **msgspec.structs.asdict(container.representation),
            **_cache(layout, container.token_ids is not None),
            "stored_bytes": container.stored_bytes,
            "ratio": layout.nbytes / container.stored_bytes,
            **(_frames(container) if verify else {}),
            "checksums": "verified" if verify else "not verified",
        }


def _frames(container: Container) -> dict[str, Any]:
    """Verifies them. Layers that are coded together share their frames' bytes in proportion to their raw sizes."""
    stored: dict[int, float] = defaultdict(float)
    together: dict[int, set[int]] = defaultdict(set)
    count = 0
    with track_bytes("Verifying", container.stored_bytes) as advance:
        for frame in container.frames():
            count, share = count + 1, frame.stored_bytes / frame.layout.nbytes
            for index, layer in frame.layout.layers.items():
                stored[index] += share * layer.nbytes
                together[index].update(frame.layout.layers)
            advance(frame.stored_bytes)
    rows = [
        {"layer": i, "raw_bytes": layer.nbytes, "stored_bytes": round(stored[i]), "group": span(sorted(together[i]))}
        for i, layer in container.layout.layers.items()
    ]
    return {"frames": count, "bytes_per_layer": rows}


def _dump(path: Path, hints: DumpHints, verify: bool) -> dict[str, Any]:
    index = DumpIndex(path, hints)
    return {
        "kind": "dump",
        "format": index.file.format,
        "axes": ",".join(index.axes),
        "batch": index.rows,
        "shard": index.place and index.place._asdict(),
        **_cache(index.layout, index.ids_name is not None),
        "stored_bytes": _size(path),
        "checksums": "not verified" if not verify else "verified" if index.file.verify() else "none",
    }


def _shards(folder: Path, hints: DumpHints) -> dict[str, Any]:
    from kvcompress.cli.caches import open_source
    from kvcompress.dumps.sets import dump_paths

    paths = dump_paths([folder])
    with open_source(folder, hints) as source:
        return {
            "kind": "shards",
            "files": len(paths),
            **_cache(source.layout, source.token_ids is not None),
            "stored_bytes": sum(map(_size, paths)),
        }


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def _profile(path: Path, verify: bool) -> dict[str, Any]:
    header = read_profile_header(path)
    if verify:
        verify_profile(path, header)
    info = header.info
    return {
        "kind": "profile",
        "id": header.id,
        "model": info.model,
        "created": header.created,
        "stored_bytes": path.stat().st_size,
        "checksums": "verified" if verify else "not verified",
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
        "fidelity": "lossy" if layout.lossy else "exact",
        "lossy": layout.lossy,
        "tokens": layout.tokens,
        "first_position": layout.start,
        "has_token_ids": has_token_ids,
        "notes": {name: text for name, text in layout.notes.items() if not name.startswith(NOTE_PREFIX)} or None,
        **({"came_from": engine} if (engine := engine_of(layout)) else {}),
        "num_layers": layout.num_layers,
        "layers": layers,
        "raw_bytes": layout.nbytes,
        "bytes_per_layer": [{"layer": index, "raw_bytes": layer.nbytes} for index, layer in layout.layers.items()],
    }

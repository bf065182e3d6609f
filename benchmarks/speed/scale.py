"""Long prompts and wide models. The values repeat the real cache, since a CPU cannot compute so many."""

import filecmp
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch

import kvcompress as kvc
from benchmarks.speed.measuring import Row, figure, slower, take_turns
from benchmarks.speed.workload import Workload
from kvcompress.codecs.transform.codec import TransformCodec
from kvcompress.core.layout import LayerLayout, Layout, Rope, TensorLayout
from kvcompress.core.rope import rotate, unrotate
from kvcompress.dumps.io import DumpWriter
from kvcompress.eval.bench.synthetic import synthetic_cache, synthetic_profile

# Llama-3.1-70B's cache, and the size of its default groups.
LAYERS, HEADS, WIDTH, TOKENS, GROUP = 80, 8, 128, 32768, 3
_CPU = torch.device("cpu")


def large_layout(layers: int, tokens: int, start: int = 0) -> Layout:
    tensors = tuple(TensorLayout(name, "bfloat16", WIDTH) for name in ("key", "value"))
    return Layout(
        start, start + tokens, layers, dict.fromkeys(range(layers), LayerLayout(tokens, 0, HEADS, HEADS, tensors))
    )


def lengthened(cache: kvc.KVCache, tokens: int, profile: kvc.Profile) -> kvc.KVCache:
    """Its tokens after the sink repeat, with their keys turned to the new positions."""
    order = torch.cat([torch.tensor([0]), 1 + torch.arange(tokens - 1) % (cache.tokens - 1)])

    def repeated(tensor: torch.Tensor, rope: Rope | None) -> torch.Tensor:
        return rotate(unrotate(tensor.float(), rope)[:, order], rope).to(tensor.dtype) if rope else tensor[:, order]

    layers = [
        kvc.Layer({name: repeated(t, profile.ropes.get(index, {}).get(name)) for name, t in layer.tensors.items()})
        for index, layer in cache.layers.items()
    ]
    return kvc.KVCache(layers, cache.token_ids[order], model=cache.layout.model)


def by_length(workload: Workload) -> Iterator[Row]:
    profile, lengths = workload.profile(), (30_000, 3_000)
    caches = [lengthened(workload.cache(), tokens, profile) for tokens in lengths]
    namespace, stores = kvc.Namespace.of(caches[0].layout), {}

    def save(cache: kvc.KVCache) -> None:
        store = stores[cache.tokens] = kvc.Store(workload.folder(), "transform", profile=profile)
        store.put(cache)
        store.flush()

    def restore(cache: kvc.KVCache) -> None:
        assert stores[cache.tokens].get(namespace, cache.token_ids).tokens == cache.tokens

    for name, work in (("Storing", save), ("Restoring", restore)):
        times = take_turns(min(workload.turns, 3), *(partial(work, cache) for cache in caches))
        yield slower(f"{name} 30,000 tokens with `transform`", "3,000 tokens", *times, 11)


def write_large_dump(path: Path, cache: kvc.KVCache) -> None:
    layout, values = large_layout(LAYERS, TOKENS), {}
    for name in ("key", "value"):
        heads = torch.cat([layer.tensors[name] for layer in cache.layers.values()])[
            : HEADS * WIDTH // cache.layers[0].tensors[name].shape[2]
        ]
        wide = heads.transpose(0, 1).reshape(cache.tokens, HEADS, WIDTH).transpose(0, 1)
        values[name] = wide.repeat(1, TOKENS // cache.tokens, 1).bfloat16()
    with path.open("wb") as file:
        writer = DumpWriter(file, layout, None)
        for index in range(LAYERS):
            writer.write(kvc.KVCache({index: kvc.Layer(values)}, num_layers=LAYERS))


def peak_of_command(*arguments: object) -> tuple[int, float]:
    """Its own peak bytes, which a parent's count would mix with the parent's, and its seconds."""
    program = (
        "import atexit, time; from benchmarks.memory import peak_bytes; from kvcompress.cli import main;"
        "started = time.time(); atexit.register(lambda: print(peak_bytes(), time.time() - started)); main()"
    )
    command = [sys.executable, "-c", program, *map(str, arguments)]
    peak, seconds = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-2:]
    return int(peak), float(seconds)


def large_dump(workload: Workload) -> Iterator[Row]:
    dump, packed, back = (workload.folder() / name for name in ("in.safetensors", "in.kvc", "out.safetensors"))
    write_large_dump(dump, workload.cache())
    for command, source, target in (("compress", dump, packed), ("decompress", packed, back)):
        peak, seconds = peak_of_command(command, source, "-o", target)
        work = f"`{command}` of {dump.stat().st_size / 2**30:.0f} GiB in Llama-3.1-70B's shape"
        yield figure(work, "", peak / 2**30, "GiB of memory", "under 1.5", peak < 1.5 * 2**30, f"{seconds:.0f} s")
    assert filecmp.cmp(dump, back, shallow=False)
    for path in (dump, packed, back):
        path.unlink()


def wide_frame(workload: Workload) -> Iterator[Row]:
    layout = large_layout(GROUP, 256, start=256)
    rope = Rope(False, 0, tuple(500_000 ** (-2 * pair / WIDTH) for pair in range(WIDTH // 2)))
    profile = synthetic_profile(layout, [range(GROUP)], {index: {"key": rope} for index in range(GROUP)})
    codec = TransformCodec(profile=profile)
    block = synthetic_cache(profile, layout)
    payload = memoryview(codec.encode(block))
    times = take_turns(workload.turns, lambda: codec.encode(block), lambda: codec.decode(payload, block.layout, _CPU))
    for direction, seconds in zip(("encoding", "decoding"), times, strict=True):
        speeds = [block.nbytes / 1e6 / taken for taken in seconds]
        work = f"`transform` {direction} one frame at that width, with a random profile"
        note = f"one thread; {block.nbytes / len(payload):.0f} times smaller"
        yield Row(work, "", median(speeds), "MB/s of cache", (min(speeds), max(speeds)), "", None, seconds, note=note)


def measure(workload: Workload) -> Iterator[Row]:
    for rows in (by_length, large_dump, wide_frame):
        yield from rows(workload)

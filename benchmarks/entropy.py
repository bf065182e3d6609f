"""The entropy coder on a real cache: each kernel's speed against the scalar one's, and size against the ideal.

python benchmarks/entropy.py --text FILE [--model M] [--profile PROFILE]
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

import kvcompress as kvc
from kvcompress.codecs.entropy import TOTAL_FREQUENCY, EntropyCoder, Runs, zigzag
from kvcompress.codecs.frames import plan_frames
from kvcompress.codecs.transform.codec import PRESET_KL, TransformCodec, TransformSettings
from kvcompress.codecs.transform.quantiser import analyse, runs_of
from kvcompress.connectors.transformers.calibration.run import ensure_profile
from kvcompress.connectors.transformers.loading import load_model
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.connectors.transformers.prompts import encode_prompt
from kvcompress.core.files import read_text

Symbols = list[tuple[NDArray[np.int32], Runs]]


def frame_symbols(cache: kvc.KVCache, codec: TransformCodec) -> Symbols:
    frames = []
    for part in plan_frames(cache.layout, codec):
        (group,) = codec.profile.groups_in(part)
        quantised = analyse(cache.read(part), codec.profile, group).quantise(codec.step)
        frames.append((quantised.values, runs_of(codec.step, quantised.side, part, codec.profile, group)))
    return frames


def ideal_bytes(frames: Symbols, frequencies: NDArray[np.int32], raw_bits: NDArray[np.uint8]) -> float:
    """The length under the tables' probabilities, with plain bits and no coder state."""
    bits = 0.0
    for values, runs in frames:
        tables = np.repeat(runs.tables, runs.lengths)
        escape, high = np.count_nonzero(frequencies, 1)[tables] - 1, zigzag(values) >> raw_bits[tables]
        bits += (raw_bits[tables] - np.log2(frequencies[tables, np.minimum(high, escape)] / TOTAL_FREQUENCY)).sum()
        bits += (2 * np.floor(np.log2((high - escape)[high >= escape] + 1)) + 1).sum()
    return bits / 8


def seconds(work: Callable[..., object], jobs: list[tuple[object, Runs]]) -> float:
    started = perf_counter()
    for data, runs in jobs:
        work(data, runs)
    return perf_counter() - started


def report(preset: str, frames: Symbols, profile: kvc.Profile, repeats: int) -> None:
    frequencies, raw_bits = (profile.tensors[f"tables.{name}"].numpy() for name in ("frequencies", "raw_bits"))
    coders = {kernel: EntropyCoder(frequencies, raw_bits, kernel) for kernel in KERNELS}
    streams = [(coders["scalar"].encode(values, runs), runs) for values, runs in frames]
    count, size = sum(len(values) for values, _ in frames), sum(len(stream) for stream, _ in streams)
    excess = size / ideal_bytes(frames, frequencies, raw_bits) - 1
    print(f"transform:{preset}: {8 * size / count:.2f} bits a symbol, {excess:.2%} above the ideal length")
    for direction, jobs in (("decode", streams), ("encode", frames)):
        # Kernels take turns, so that a busy moment slows both.
        rounds = [{k: seconds(getattr(coder, direction), jobs) for k, coder in coders.items()} for _ in range(repeats)]
        for kernel in KERNELS:
            ratios = [times["scalar"] / times[kernel] for times in rounds]
            speed = count / median(times[kernel] for times in rounds) / 1e6
            spread = f"{median(ratios):.1f} times scalar ({min(ratios):.1f} to {max(ratios):.1f})"
            print(f"  {direction} {kernel:6} {speed:5.0f} M symbols/s  {'' if kernel == 'scalar' else spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--profile")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()

    model, tokenizer, cache_dtype = load_model(ModelOptions(args.model))
    profile = ensure_profile(model, tokenizer, args.profile)
    ids = encode_prompt(tokenizer, read_text(args.text)[: 10 * args.tokens])[: args.tokens]
    cache = kvc.extract(model, ids, dtype=cache_dtype)
    for preset in PRESET_KL:
        report(preset, frame_symbols(cache, TransformCodec(TransformSettings(preset), profile)), profile, args.repeats)


if __name__ == "__main__":
    main()

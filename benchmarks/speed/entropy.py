"""Entropy decoding of a real cache's symbols, beside our scalar kernel and constriction's ANS."""

from collections.abc import Callable, Iterator

import constriction
import numpy as np
from numpy.typing import NDArray

import kvcompress as kvc
from benchmarks.speed.measuring import Row, faster, take_turns
from benchmarks.speed.workload import Workload
from kvcompress.codecs.entropy import TOTAL_FREQUENCY, EntropyCoder, Runs, zigzag
from kvcompress.codecs.frames import plan_frames
from kvcompress.codecs.transform.analysis import analyse
from kvcompress.codecs.transform.codec import TransformCodec
from kvcompress.codecs.transform.quantiser import quantise, runs_of

Symbols = list[tuple[NDArray[np.int32], Runs]]


def frame_symbols(cache: kvc.KVCache, codec: TransformCodec) -> Symbols:
    frames = []
    for part in plan_frames(cache.layout, codec):
        (group,) = codec.profile.groups_in(part)
        quantised = quantise(analyse(cache.read(part), codec.profile, group), codec.step)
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


def constriction_decoder(
    frames: Symbols, frequencies: NDArray[np.int32], raw_bits: NDArray[np.uint8]
) -> Callable[[], object]:
    """It gets its easiest task: one call for each table of a frame, and no plain bits, escapes or reordering."""
    sizes = np.count_nonzero(frequencies, 1)
    models = [
        constriction.stream.model.Categorical(row[:size] / TOTAL_FREQUENCY, perfect=False)
        for row, size in zip(frequencies, sizes, strict=True)
    ]
    streams, expected = [], []
    for values, runs in frames:
        tables, coder = np.repeat(runs.tables, runs.lengths), constriction.stream.stack.AnsCoder()
        symbols = np.minimum(zigzag(values) >> raw_bits[tables], sizes[tables] - 1).astype(np.int32)
        used, counts = np.unique(tables, return_counts=True)
        for table in used[::-1]:
            coder.encode_reverse(symbols[tables == table], models[table])
        streams.append((coder.get_compressed(), list(zip(used, counts.tolist(), strict=True))))
        expected = symbols[tables == used[-1]]

    def decode() -> NDArray[np.int32]:
        for words, calls in streams:
            coder = constriction.stream.stack.AnsCoder(words)
            for table, count in calls:
                found = coder.decode(models[table], count)
        return found

    assert np.array_equal(decode(), expected)
    return decode


def measure(workload: Workload) -> Iterator[Row]:
    profile = workload.profile()
    frames = frame_symbols(workload.cache().select(end=1024), TransformCodec(profile=profile))
    tables = [profile.tensors[f"tables.{name}"].numpy() for name in ("frequencies", "raw_bits")]
    streams = [(profile.coder.encode(values, runs), runs) for values, runs in frames]

    def decoder(coder: EntropyCoder) -> Callable[[], object]:
        return lambda: sum(len(coder.decode(*stream)) for stream in streams)

    peers = decoder(EntropyCoder(*tables, "scalar")), constriction_decoder(frames, *tables)
    ours, scalar, theirs = take_turns(workload.quick_turns, decoder(profile.coder), *peers)
    count, size = sum(len(values) for values, _ in frames), sum(len(stream) for stream, _ in streams)
    note = f"{8 * size / count:.2f} bits a symbol, {size / ideal_bytes(frames, *tables) - 1:.2%} above the ideal"
    yield faster("Entropy decoding", "our scalar kernel", ours, scalar, 4, note)
    yield faster("Entropy decoding", "constriction's ANS", ours, theirs, 10)

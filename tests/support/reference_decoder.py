"""A second decoder, written from docs/format.md. It is slow and plain, and shares no code with the package."""

import io
import json
import struct
from itertools import accumulate, groupby

import msgspec
import numpy as np
import xxhash
import zstandard
from safetensors import safe_open

BYTES_AND_MANTISSA_BITS = {"float32": (4, 23), "bfloat16": (2, 7), "float16": (2, 10), "float8_e4m3fn": (1, 3)}


def read_records(data):
    while data:
        tag, checksum, version, header, payload = struct.unpack_from("<4sQHII", data)
        end = 22 + header + payload
        assert (version, checksum) == (1, xxhash.xxh3_64_intdigest(data[12:end]))
        yield tag, data[4:12], msgspec.msgpack.decode(data[22 : 22 + header]), data[22 + header : end]
        data = data[end:]


def decode_file(data, profile_path):
    """Token ids, and by (layer, name) the tensor: its bits for an exact codec, float64 values for `transform`."""
    (tag, first, _, ids), *frames, (end_tag, _, seal, _) = read_records(data)
    assert (tag, end_tag) == (b"\x89KVC", b"KVCE")
    assert seal == xxhash.xxh3_64_intdigest(first + b"".join(frame[1] for frame in frames))
    pieces = {}
    for _, _, ((codec, _, _), (start, _, _, kinds)), payload in frames:
        layers = sorted((index, layer) for indices, layer in kinds for index in indices)
        parts = []
        for index, (tokens, _, heads, _, tensors, states, _) in layers:
            parts += [((index, name), dtype, (heads, tokens, width)) for name, dtype, width in tensors]
            parts += [((index, name), dtype, tuple(shape)) for name, dtype, shape in states]
        stream = io.BytesIO(payload)
        if codec.startswith("transform"):
            arrays = transform(stream, parts, start, profile_path)
        else:
            arrays = lossless(stream, parts) if codec == "lossless" and stream.read(1)[0] else raw(stream, parts)
        for (key, _, _), array in zip(parts, arrays, strict=True):
            pieces.setdefault(key, []).append(array)
    planes = np.frombuffer(zstandard.decompress(ids), np.uint8).reshape(4, -1).astype(int)
    tensors = {key: np.concatenate(found, 1) if len(found) > 1 else found[0] for key, found in pieces.items()}
    return sum(plane << 8 * n for n, plane in enumerate(planes)), tensors


def joined(runs):
    return [(table, sum(length for _, length in same)) for table, same in groupby(runs, lambda run: run[0])]


def symbol_runs(stream, frequencies, runs, lanes=32):
    states, found = list(struct.unpack(f"<{lanes}I", stream.read(4 * lanes))), []
    for table, length in runs:
        starts = [0, *accumulate(map(int, frequencies[table]))]
        found.append([])
        for i in range(length):
            high, slot = divmod(states[i % lanes], 65536)
            s = next(s for s in range(32) if starts[s] <= slot < starts[s + 1])
            x = (starts[s + 1] - starts[s]) * high + slot - starts[s]
            states[i % lanes] = x if x >= 65536 else x * 65536 + int.from_bytes(stream.read(2), "little")
            found[-1].append(s)
    assert states == [65536] * lanes and not stream.read()
    return found


def section(stream):
    return stream.read(int.from_bytes(stream.read(4), "little"))


def bits_of(data):
    return (byte >> n & 1 for byte in data for n in range(8))


def number(bits, count):
    return sum(next(bits) << n for n in range(count))


def integers(stream, frequencies, raw_bits, runs):
    bits, codes = bits_of(section(stream)), []
    for (table, _), symbols in zip(runs, symbol_runs(stream, frequencies, runs), strict=True):
        r, escape = int(raw_bits[table]), np.count_nonzero(frequencies[table]) - 1
        run = [s * 2**r + number(bits, r) for s in symbols]
        for i in (i for i, s in enumerate(symbols) if s == escape):
            n = next(n for n, bit in enumerate(bits) if bit)
            run[i] += (2**n + number(bits, n) - 1) * 2**r
        codes += run
    return np.array([-(code + 1) // 2 if code % 2 else code // 2 for code in codes])


def raw(stream, parts):
    for _, dtype, shape in parts:
        size = BYTES_AND_MANTISSA_BITS[dtype][0]
        yield np.frombuffer(stream.read(size * int(np.prod(shape))), f"<u{size}").reshape(shape)


def plane(stream, count, k):
    if k == 8:
        return np.array(list(stream.read(count)))
    stripe = -(-count // 64) * 8
    data, values = stream.read(k * stripe), np.zeros((8, stripe), int)
    for i in range(stripe):
        bits = bits_of(data[i::stripe])
        values[:, i] = [number(bits, k) for _ in range(8)]
    return values.ravel()[:count]


def lossless(stream, parts):
    shapes = [s if len(s) == 3 else (1, int(np.prod(s[:-1])), s[-1] if s else 1) for _, _, s in parts]
    pivots, modes = np.frombuffer(zstandard.decompress(section(stream)), np.uint8).reshape(2, -1).astype(int)
    low, high = np.frombuffer(zstandard.decompress(section(stream)), np.uint8).reshape(2, -1, 32).astype(int)
    lengths = [tokens for heads, tokens, width in shapes for _ in range(heads * width)]
    runs = joined(zip(modes // 2, lengths, strict=True))
    symbols = np.concatenate(symbol_runs(io.BytesIO(section(stream)), low + 256 * high, runs, 64))
    sections = [io.BytesIO(section(stream)) for _ in parts]
    for (_, dtype, shape), (heads, tokens, width), rest in zip(parts, shapes, sections, strict=True):
        size, mantissa_bits = BYTES_AND_MANTISSA_BITS[dtype]
        s, symbols = np.split(symbols, [heads * width * tokens])
        (pivot, pivots), (mode, modes) = np.split(pivots, [heads * width]), np.split(modes, [heads * width])
        s = s.reshape(heads, width, tokens).transpose(0, 2, 1)
        mantissas, zeros = np.zeros((heads, tokens * width), int), rest.read(1)[0]
        for head in range(heads):
            for lowest in range(zeros, mantissa_bits, 8):
                mantissas[head] += plane(rest, tokens * width, min(8, mantissa_bits - lowest)) << lowest
        exponents = pivot.reshape(heads, 1, width) - s // 2
        exponents[s >= 30] = list(rest.read())
        signs = (s ^ mode.reshape(heads, 1, width)) % 2
        yield (signs << 8 * size - 1 | exponents << mantissa_bits | mantissas.reshape(s.shape)).reshape(shape)


def transform(stream, parts, start, profile_path):
    with safe_open(profile_path, "numpy") as file:
        info, names = json.loads(file.metadata()["kvcompress.profile"]), file.keys()
        profile = {name: file.get_tensor(name) for name in names}
    layers, tokens = sorted({index for (index, _), _, _ in parts}), parts[0][2][1]
    group = info["groups"].index(layers)
    vectors = [
        (key, shape[2])
        for index in layers
        for _ in range(next(shape[0] for key, _, shape in parts if key[0] == index))
        for key, _, shape in parts
        if key[0] == index
    ]
    spreads, sinks = profile[f"groups.{group}.spreads"].astype(int), int(start == 0)
    width = len(spreads)

    kind, step = struct.unpack("<Bh", stream.read(3))
    assert kind == 1
    bands = [first for first in (0, 8, 16, 32, 64, *range(128, width, 128)) if first < width]
    shifts = np.frombuffer(stream.read(len(bands)), np.int8).astype(int)
    sink_steps = np.frombuffer(stream.read(2 * sinks * len(vectors)), "<i2").reshape(sinks, len(vectors))
    described = list(stream.read(tokens - sinks))
    distances = list(stream.read(sum(byte // 64 for byte in described)))
    weights = [half - 7 for byte in stream.read(-(-len(distances) // 2)) for half in (byte % 16, byte // 16)]
    classes = [[t for t, byte in enumerate(described) if byte // 8 % 8 == number] for number in range(8)]
    runs = [(80, sinks * width)] + [
        (spreads[c] + shifts[sum(first <= c for first in bands) - 1] + shift - step, len(members))
        for shift, members in zip((-36, -20, -11, -5, 0, 6, 13, 22), classes, strict=True)
        for c in range(width if members else 0)
    ]
    runs = joined((min(max((d + 96) // 2, 0), 143), length) for d, length in runs)
    values = integers(stream, profile["tables.frequencies"], profile["tables.raw_bits"], runs)

    y, rest = np.zeros((tokens - sinks, width)), values[sinks * width :]
    for members in filter(None, classes):
        ours, rest = np.split(rest, [width * len(members)])
        y[members] = ours.reshape(width, -1).T
    for t, byte in enumerate(described):
        y[t] *= 2 ** ((step + (-26, -19, -12, -6, 0, 6, 12, 19)[byte % 8]) / 16)
        for _ in range(byte // 64):
            y[t] += weights.pop(0) / 8 * y[t - distances.pop(0)]
    y = y @ profile[f"groups.{group}.basis"].astype(float)
    columns = []
    for index in layers:
        mean, axes, scales = (profile[f"layers.{index}.{name}"].astype(float) for name in ("mean", "axes", "scales"))
        ours, y = np.split(y, [len(mean)], 1)
        columns.append((ours / scales) @ axes + mean)
    sink_rows = values[: sinks * width].reshape(sinks, width) * np.repeat(
        2 ** (sink_steps / 16), [w for _, w in vectors], 1
    )
    rows = np.concatenate([sink_rows, np.concatenate(columns, 1)])

    heads = {key: [] for key, _, _ in parts}
    for (index, name), size in vectors:
        vector, rows = np.split(rows, [size], 1)
        if (which := info["rotated"].get(str(index), {}).get(name)) is not None:
            rope = info["ropes"][which]
            for i, frequency in enumerate(rope["frequencies"]):
                pair = np.array([2 * i, 2 * i + 1] if rope["interleaved"] else [i, len(rope["frequencies"]) + i])
                (a, b), t = vector[:, pair + rope["offset"]].T, np.arange(start, start + tokens) * frequency
                vector[:, pair + rope["offset"]] = np.stack(
                    [a * np.cos(t) - b * np.sin(t), b * np.cos(t) + a * np.sin(t)], 1
                )
        heads[index, name].append(vector)
    return [np.stack(found) for found in heads.values()]

"""The payload of `transform`, and the profile that it needs."""

import json
import struct

import numpy as np
from safetensors import safe_open

from support.reference_decoder.entropy import Table, integer_stream, joined, note, read_array, signed, two_ended_streams
from support.reference_decoder.exact import lossless

STEP_OFFSETS = {1: (-26, -19, -12, -6, 0, 6, 12, 19), 2: (-64, -44, -29, -18, -9, 0, 6, 12)}
SHIFT_CLASSES = (-36, -20, -11, -5, 0, 6, 13, 22)


def transform(payload, parts, version, start, profile_path, seen):
    if payload.read(1) == b"\0":
        seen.add("too large to round")
        return lossless(payload, parts, version, seen)
    with safe_open(profile_path, "numpy") as file:
        info, names = json.loads(file.metadata()["kvcompress.profile"]), file.keys()
        profile = {name: file.get_tensor(name) for name in names}
    layers, tokens, sinks = sorted({index for (index, _), _, _ in parts}), parts[0][2][1], int(start == 0)
    vectors = [
        (key, shape[2])
        for index in layers
        for _ in range(next(shape[0] for key, _, shape in parts if key[0] == index))
        for key, _, shape in parts
        if key[0] == index
    ]
    group = info["groups"].index(layers)
    tables = list(map(Table, profile["tables.frequencies"], profile["tables.raw_bits"]))
    given = payload, tables, profile[f"groups.{group}.spreads"].astype(int), sinks, len(vectors), tokens - sinks
    sink_steps, sink_integers, coefficients = version_1(*given) if version == 1 else version_2(*given, seen)

    note(seen, {"completion": coefficients[:, len(profile[f"groups.{group}.importance"]) :].any()})
    y, columns = coefficients @ basis_of(profile, group), []
    for index in layers:
        mean, axes, scales = (profile[f"layers.{index}.{name}"].astype(float) for name in ("mean", "axes", "scales"))
        ours, y = np.split(y, [len(mean)], 1)
        blocks = len(axes) // axes.shape[1]
        by_block = zip(np.split(ours / scales, blocks, 1), np.split(axes, blocks), strict=True)
        columns.append(np.concatenate([part @ block for part, block in by_block], 1) + mean)
    sink_rows = sink_integers * np.repeat(size(sink_steps), [width for _, width in vectors], 1)
    rows = np.concatenate([sink_rows, np.concatenate(columns, 1)])

    heads = {key: [] for key, _, _ in parts}
    for (index, name), width in vectors:
        vector, rows = np.split(rows, [width], 1)
        if (which := info["rotated"].get(str(index), {}).get(name)) is not None:
            rotate(vector, info["ropes"][which], start)
        heads[index, name].append(vector)
    return [np.stack(found) for found in heads.values()]


def basis_of(profile, group):
    rows = profile[f"groups.{group}.basis"].astype(float)
    if (rough := profile.get(f"groups.{group}.rough_basis")) is not None:
        scales = np.repeat(profile[f"groups.{group}.rough_scales"].astype(float), 64, 1)
        rows = np.concatenate([rows, rough * scales[:, : rows.shape[1]]])
    stored, width = rows.shape
    y = rows / np.linalg.norm(rows, axis=1, keepdims=True) + np.eye(stored, width)
    return np.concatenate([rows, np.eye(width)[stored:] - (np.linalg.inv(y[:, :stored]) @ y[:, stored:]).T @ y])


def version_1(payload, tables, spreads, sinks, vectors, others):
    (step,), width = struct.unpack("<h", payload.read(2)), len(spreads)
    relative = shifted_by_band(payload, spreads) - step
    sink_steps = read_array(payload, "<i2", sinks * vectors).reshape(sinks, vectors)
    step_classes, classes, links = read_tokens(payload, others)
    members = [np.flatnonzero(classes == number) for number in range(8)]
    runs = [(table_number(80), sinks * width)]
    for shift, ours in zip(SHIFT_CLASSES, members, strict=True):
        runs += [(table_number(d + shift), len(ours)) for d in relative if len(ours)]
    sink_integers, rest = np.split(integer_stream(payload, tables, joined(runs)), [sinks * width])

    integers = np.zeros((others, width))
    for ours in members:
        values, rest = np.split(rest, [width * len(ours)])
        integers[ours] = values.reshape(width, len(ours)).T
    return sink_steps, sink_integers.reshape(sinks, width), coefficients_of(integers, step, 1, step_classes, links)


def version_2(payload, tables, spreads, sinks, vectors, others, seen):
    (per_stream, step, kept), width = struct.unpack("<BhI", payload.read(7)), len(spreads)
    sink_steps = read_array(payload, "<i2", sinks * vectors).reshape(sinks, vectors)
    sink_integers = read_array(payload, "i1", sinks * width).reshape(sinks, width)
    stripe_shifts = read_array(payload, "i1", -(-others // 32))
    relative = shifted_by_band(payload, spreads[:kept]) - step
    step_classes, stripe_of, links = read_tokens(payload, others)
    stripes = [np.flatnonzero(stripe_of == number) for number in range(len(stripe_shifts))]
    assert [len(ours) for ours in stripes] == [min(32, others - first) for first in range(0, others, 32)]

    streams = two_ended_streams(payload, [len(ours) for ours in stripes[::per_stream]])
    integers = np.zeros((others, width))
    for number, (ours, shift) in enumerate(zip(stripes, stripe_shifts, strict=True)):
        for component, d in enumerate(relative):
            codes = streams[number // per_stream].step(len(ours), tables[table_number(d + shift)], seen)
            integers[ours, component] = signed(codes)
    for stream in streams:
        stream.finish()

    note(seen, {"sink": sinks, "sink alone": not others, "kept < width": others and kept < width})
    note(seen, {"band past 128": kept > 128, "link": any(links), "links of one token": any(len(a) > 1 for a in links)})
    note(seen, {"several streams": len(streams) > 1, "stripes in one stream": len(stripes) > len(streams)})
    note(seen, {"short last stripe": others > 32 and others % 32, "mingled stripes": any(np.diff(stripe_of) < 0)})
    note(seen, {"short last stream": len(streams) > 1 and len(stripes) % per_stream})
    return sink_steps, sink_integers, coefficients_of(integers, step, 2, step_classes, links)


def size(index):
    return 2 ** (index / 16)


def table_number(d):
    return min(max((d + 96) // 2, 0), 143)


def shifted_by_band(payload, spreads):
    bands = [first for first in (0, 8, 16, 32, 64, *range(128, len(spreads), 128)) if first < len(spreads)]
    return spreads + np.repeat(read_array(payload, "i1", len(bands)), np.diff([*bands, len(spreads)]))


def read_tokens(payload, count):
    """Each token's step class, its stripe or shift class, and its links as `(distance, weight)`."""
    described = read_array(payload, "u1", count)
    distances = payload.read(sum(described // 64))
    weights = (half - 7 for byte in payload.read(-(-len(distances) // 2)) for half in (byte % 16, byte // 16))
    links = zip(distances, weights, strict=False)
    return described % 8, described // 8 % 8, [[next(links) for _ in range(byte // 64)] for byte in described]


def coefficients_of(integers, step, version, step_classes, links):
    found = np.zeros_like(integers)
    for t, (step_class, ours) in enumerate(zip(step_classes, links, strict=True)):
        found[t] = integers[t] * size(step + STEP_OFFSETS[version][step_class])
        for distance, weight in ours:
            assert 0 < distance <= t
            found[t] += weight / 8 * found[t - distance]
    return found


def rotate(vector, rope, start):
    for i, frequency in enumerate(rope["frequencies"]):
        pair = np.array([2 * i, 2 * i + 1] if rope["interleaved"] else [i, len(rope["frequencies"]) + i])
        (a, b), t = vector[:, pair + rope["offset"]].T, np.arange(start, start + len(vector)) * frequency
        vector[:, pair + rope["offset"]] = np.stack([a * np.cos(t) - b * np.sin(t), b * np.cos(t) + a * np.sin(t)], 1)

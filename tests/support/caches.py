"""Caches and a profile that need no model."""

import torch
from msgspec.structs import replace

from kvcompress import KVCache, Layer
from kvcompress.codecs.transform.fitting import HeldBack, fit_profile
from kvcompress.codecs.transform.groups import groups_of_size
from kvcompress.codecs.transform.profile_home import without_state
from kvcompress.codecs.transform.profile_info import Calibration
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.core.dtypes import FLOAT_TYPES, torch_dtype
from kvcompress.core.layout import ModelId, Rope
from kvcompress.core.rope import rotate
from kvcompress.core.tensors import bytes_of

DTYPES = [torch_dtype(name) for name in FLOAT_TYPES]
# By the name of its golden file.
BASELINES = {
    **{name: name for name in ("zstd", "fp8", "int8", "int4", "turboquant")},
    "kivi": "kivi:bits=3,group=4,window=2",
    "cachegen": "cachegen:tp=2",
}
MODEL = ModelId("synthetic", "0" * 32)
ROPE = Rope(False, 0, (1.0, 0.1, 0.01, 0.001))
LAYERS, HEADS, KEY_WIDTH, VALUE_WIDTH = 4, 2, 8, 6


def random_floats(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    scales = torch.rand(shape[-1:], generator=generator) * 4
    return (torch.randn(shape, generator=generator) * scales + scales.flip(0) - 2).to(dtype)


def random_bits(shape, dtype, seed=0):
    """Every bit pattern is as likely, NaNs and infinities included."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel()
    bits = torch.randint(256, (max(count, 1) * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    return bits.view(dtype)[:count].view(shape)


def correlated_cache(tokens, dtype=torch.bfloat16, seed=0, start=0, model=MODEL):
    """Like a model's: a few factors drive every layer, and keys are rotated."""
    width = LAYERS * HEADS * (KEY_WIDTH + VALUE_WIDTH)
    mixing = torch.randn(6, width, generator=torch.Generator().manual_seed(1234)) / 2
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(tokens, 6, generator=generator) @ mixing + 0.02 * torch.randn(tokens, width, generator=generator)
    values = (rows + 0.5).view(tokens, LAYERS, HEADS, KEY_WIDTH + VALUE_WIDTH).permute(1, 2, 0, 3)
    layers = [
        Layer({"key": rotate(layer[..., :KEY_WIDTH], ROPE, start).to(dtype), "value": layer[..., KEY_WIDTH:].to(dtype)})
        for layer in values
    ]
    return KVCache(layers, torch.randint(1000, (tokens,), generator=generator), start=start, model=model)


def odd_cache(tokens=40):
    """One of everything that a cache may hold."""
    layers = {
        0: Layer(
            {"key": random_floats((2, tokens, 12), torch.bfloat16), "value": random_floats((2, tokens, 5), torch.half)},
            first_head=2,
            total_heads=4,
        ),
        1: Layer({"latent": random_floats((1, tokens, 20), torch.float8_e4m3fn, 1)}),
        2: Layer(),
        3: Layer({name: random_floats((3, 7, 4), torch.float32, 2) for name in ("key", "value")}, window=8),
        5: Layer(states={"conv": random_floats((6, 4), torch.bfloat16), "ssm": random_floats((2, 3, 4), torch.float)}),
        9: Layer({"key": random_floats((1, tokens, 3), torch.bfloat16)}, {"count": torch.tensor(3.0)}),
    }
    return KVCache(layers, range(7, 7 + tokens), start=5, num_layers=12, model=MODEL, notes={"by": "a test"})


def synthetic_profile(model=MODEL, seed=0, quick=False, dtype=torch.float32, noise=0):
    """Errors matter equally everywhere, so the step is the size of a value's error. Every KL has `noise` added."""
    shape = correlated_cache(0, torch.float32, model=model).layout
    statistics = Statistics(shape, groups_of_size(shape, 2), {index: {"key": ROPE} for index in range(LAYERS)})
    generator = torch.Generator().manual_seed(seed)
    for number in range(4):
        cache = correlated_cache(500, torch.float32, 100 + 10 * seed + number)
        gradient = cache.copy()
        for tensor in gradient.parts():
            tensor.normal_(generator=generator)
        statistics.add(cache, [gradient])
    held = correlated_cache(500, dtype, 99, model=model)
    return fit_profile(
        statistics,
        Calibration(quick, "synthetic", 4, 2000),
        [HeldBack(held, lambda c: {"all": torch.tensor([rms_error(held, c) ** 2 + noise])})],
    )


def rms_error(first, second):
    errors = [(a.double() - b.double()).flatten() for a, b in zip(first.parts(), second.parts(), strict=True)]
    return float(torch.cat(errors).square().mean().sqrt())


def assert_same_layout(found, expected):
    assert replace(found.layout, lossy=False) == replace(expected.layout, lossy=False)
    assert (found.token_ids is None) == (expected.token_ids is None)
    assert found.token_ids is None or found.token_ids.tolist() == expected.token_ids.tolist()


def assert_identical(found, expected):
    assert_same_layout(found, expected)
    assert found.layout.lossy == expected.layout.lossy
    for ours, theirs in zip(found.parts(), expected.parts(), strict=True):
        assert bytes_of(ours) == bytes_of(theirs)


def noise_profile(shape):
    """For caches of unit noise with the layers of this layout. It has no gradients, so the step sets the error."""
    shape = replace(without_state(shape.select(end=shape.start)), start=0, end=0)
    statistics, generator = Statistics(shape, groups_of_size(shape, 2), {}), torch.Generator().manual_seed(0)
    layers = {index: replace(layer, tokens=2000) for index, layer in shape.layers.items()}
    cache = KVCache.empty(replace(shape, end=2000, layers=layers)).to_dtype(torch.float32)
    for tensor in cache.parts():
        tensor.normal_(generator=generator)
    statistics.add(cache)
    return fit_profile(statistics, Calibration(False, "noise", 1, 2000, False), [HeldBack(cache.select(end=256), None)])

"""A profile and a cache that cost as much to code as real ones, for a model whose weights are not at hand.

The numbers imitate SmolLM2-135M's statistics. Compression ratios on them say nothing of any model.
"""

from collections.abc import Sequence
from math import isqrt, sqrt

import torch
from msgspec.structs import replace

from kvcompress.codecs.frame_header import PackedLayout
from kvcompress.codecs.transform.basis import Basis
from kvcompress.codecs.transform.matrices import by_blocks
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_info import VERSION, Calibration, CurvePoint, ProfileInfo
from kvcompress.codecs.transform.rows import Ropes, write_rows
from kvcompress.codecs.transform.tables import INDICES_PER_OCTAVE, RAW_BITS, fit_frequencies, sizes_of
from kvcompress.core.cache import KVCache
from kvcompress.core.layout import Layout, ModelId

SYNTHETIC_MODEL = ModelId("synthetic", "kvcompress-bench-synthetic")

# The default preset comes out at a step of 1.
_CURVE = [
    CurvePoint(step=0.25, kl=0.00025, ratio=10.8),
    CurvePoint(step=0.5, kl=0.001, ratio=16.8),
    CurvePoint(step=1, kl=0.004, ratio=27.6),
    CurvePoint(step=2, kl=0.016, ratio=48.5),
    CurvePoint(step=4, kl=0.064, ratio=91),
]
# Standard deviations fall as a power of the component's rank at first, and then exponentially.
_POWER = 0.72
_TAIL_OCTAVES = 4.4
_FLAT_SHARE = 0.0005
_LEVEL_OCTAVES = -2.4

# Shares of a token's variance: what its word always brings, and what it has in common with the token before.
_WORD_SHARE = 0.35
_NEIGHBOUR_SHARE = 0.15
_WORDS = 2048

# Standard deviations of logarithms.
_TOKEN_SIZE_DEVIATION = 0.2
_SCALE_DEVIATION = 0.4
_IMPORTANCE_DEVIATION = 0.5

_CPU = torch.device("cpu")


def synthetic_profile(
    shape: Layout, groups: Sequence[Sequence[int]], ropes: Ropes, device: torch.device = _CPU
) -> Profile:
    """For the layers of `shape` that are in `groups`. It belongs to `SYNTHETIC_MODEL`, and so to no real one."""
    generator = torch.Generator().manual_seed(0)
    shape = shape.select(layers=sorted(index for group in groups for index in group), end=shape.start)
    tensors = {"tables.raw_bits": torch.tensor(RAW_BITS), "tables.frequencies": torch.tensor(fit_frequencies()).int()}
    for index, layer in shape.layers.items():
        width = layer.row_width
        tensors[f"layers.{index}.mean"] = 0.5 * torch.randn(width, generator=generator)
        axes = _orthogonal(width // layer.heads, generator, device)
        tensors[f"layers.{index}.axes"] = axes.repeat(layer.heads, 1).half().cpu()
        tensors[f"layers.{index}.scales"] = (_SCALE_DEVIATION * torch.randn(width, generator=generator)).exp()
    for number, group in enumerate(groups):
        width = sum(shape.layers[index].row_width for index in group)
        octaves = _deviation_octaves(width)
        tensors |= Basis.of(_orthogonal(width, generator, device)).tensors(number)
        tensors[f"groups.{number}.edge_slope"] = torch.ones(1)
        tensors[f"groups.{number}.spreads"] = (INDICES_PER_OCTAVE * octaves).round().short()
        tensors[f"groups.{number}.importance"] = _importance(octaves.exp2(), generator)

    distinct = list(dict.fromkeys(rope for named in ropes.values() for rope in named.values()))
    info = ProfileInfo(
        version=VERSION,
        model=SYNTHETIC_MODEL,
        shape=PackedLayout.of(shape),
        groups=[list(group) for group in groups],
        ropes=distinct,
        rotated={i: {name: distinct.index(rope) for name, rope in named.items()} for i, named in ropes.items()},
        calibration=Calibration(quick=True, source="synthetic", texts=0, text_tokens=0),
        curve=_CURVE,
    )
    return Profile.create(info, tensors)


def synthetic_cache(profile: Profile, layout: Layout, device: torch.device = _CPU) -> KVCache:
    """Values with the profile's statistics, at the positions and in the dtypes of `layout`."""
    generator = torch.Generator(device).manual_seed(0)
    cache = KVCache.empty(replace(layout, model=profile.info.model), device=device)
    # Zipf's law, so that common words recur within a chunk.
    words = (_WORDS ** torch.rand(layout.tokens, generator=generator, device=device)).long() - 1

    def tensor(name: str) -> torch.Tensor:
        return profile.tensors[name].to(device).float()

    for number, group in enumerate(profile.info.groups):
        deviations = torch.from_numpy(sizes_of(profile.tensors[f"groups.{number}.spreads"].numpy())).to(device)
        coefficients = _unit_coefficients(words, len(deviations), generator) * deviations
        weighted = coefficients @ Basis.read(profile.tensors, number).rows(len(deviations), device)
        by_layer = weighted.split([layout.layers[index].row_width for index in group], 1)
        for index, part in zip(group, by_layer, strict=True):
            axes = tensor(f"layers.{index}.axes")
            rows = by_blocks(part / tensor(f"layers.{index}.scales"), axes.unflatten(0, (-1, axes.shape[1])))
            write_rows(rows + tensor(f"layers.{index}.mean"), cache.select(layers=[index]), profile.ropes)
    return cache


def _orthogonal(size: int, generator: torch.Generator, device: torch.device) -> torch.Tensor:
    """Dense. A Kronecker product, since one decomposition of this size takes long."""
    first = max(factor for factor in range(1, isqrt(size) + 1) if size % factor == 0)
    factors = [torch.linalg.qr(torch.randn(n, n, generator=generator))[0] for n in (first, size // first)]
    left, right = (factor.contiguous().to(device) for factor in factors)
    return torch.kron(left, right)


def _deviation_octaves(width: int) -> torch.Tensor:
    """The base-2 logarithm of each component's standard deviation, largest first."""
    share = (torch.arange(width) + 0.5) / width
    return _LEVEL_OCTAVES - _POWER * (share + _FLAT_SHARE).log2() - _TAIL_OCTAVES * share


def _importance(deviations: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Slopes for the leading components, so that tokens get different steps, as real ones do."""
    known = max(len(deviations) // 8, 1)
    slopes = torch.randn(len(deviations), generator=generator) / deviations
    slopes *= _IMPORTANCE_DEVIATION / sqrt(known)
    slopes[known:] = 0
    return slopes


def _unit_coefficients(words: torch.Tensor, width: int, generator: torch.Generator) -> torch.Tensor:
    """`[tokens, width]`, of about unit variance. Tokens resemble earlier ones, so the encoder finds links."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=words.device)

    tokens = len(words)
    between = normal(tokens + 1, width)
    values = sqrt(_WORD_SHARE) * normal(_WORDS, width)[words]
    values += sqrt(_NEIGHBOUR_SHARE) * (between[1:] + between[:-1])
    values += sqrt(1 - _WORD_SHARE - 2 * _NEIGHBOUR_SHARE) * normal(tokens, width)
    return values * (_TOKEN_SIZE_DEVIATION * normal(tokens, 1)).exp()

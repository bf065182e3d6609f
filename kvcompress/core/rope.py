"""Rotary position embeddings: applying them, undoing them, and finding them from a model's own keys."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import tau

import numpy as np
import torch
from numpy.typing import NDArray

from kvcompress.core.layout import Rope
from kvcompress.core.streams import current_stream, uploaded


def rotate(x: torch.Tensor, rope: Rope, start: int = 0) -> torch.Tensor:
    """Applies `rope` to float32 `[..., tokens, width]`, whose first token is at position `start`."""
    return _turn(x, rope, *_turns(rope.frequencies, start, x.shape[-2], x.device, current_stream(x.device)))


def unrotate(x: torch.Tensor, rope: Rope, start: int = 0) -> torch.Tensor:
    """The inverse of `rotate`, to within rounding."""
    cos, sin = _turns(rope.frequencies, start, x.shape[-2], x.device, current_stream(x.device))
    return _turn(x, rope, cos, -sin)


def _turn(x: torch.Tensor, rope: Rope, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = _pairs(rope.interleaved, rope.offset, len(rope.frequencies))
    turned = x.clone()
    turned[..., first].mul_(cos).addcmul_(x[..., second], sin, value=-1)
    turned[..., second].mul_(cos).addcmul_(x[..., first], sin)
    return turned


def _pairs(interleaved: bool, offset: int, count: int) -> tuple[slice, slice]:
    end = offset + 2 * count
    if interleaved:
        return slice(offset, end, 2), slice(offset + 1, end, 2)
    return slice(offset, offset + count), slice(offset + count, end)


@lru_cache(maxsize=16)  # every layer of a frame asks for the same ones
def host_turns(frequencies: tuple[float, ...], start: int, tokens: int) -> NDArray[np.float32]:
    """Cosines and sines, `[2, tokens, pairs]`. Angles are float64 so that far positions agree on every machine."""
    angles = np.outer(np.arange(start, start + tokens, dtype=np.float64), frequencies)
    return np.array([np.cos(angles), np.sin(angles)], np.float32)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # a later caller may want gradients
def _turns(
    frequencies: tuple[float, ...], start: int, tokens: int, device: torch.device, stream: object
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each `stream` has its own, since one that is dropped here may still be read by work queued on another."""
    cos, sin = uploaded(host_turns(frequencies, start, tokens), device)
    return cos, sin


# A rotation must leave at most this share of the change with position unexplained. bf16 leaves about 0.01, and
# a model with learned positions leaves about 1.
_MAX_UNEXPLAINED = 0.2
# A change smaller than this share of the values is rounding.
_MIN_CHANGE = 0.02


def fit_rope(samples: torch.Tensor, positions: Sequence[int]) -> Rope | None:
    """Finds the rotation in `[samples, positions, width]`: the same vectors as seen at each of `positions`.

    Positions start at 0 and 1, and grow by a small factor, so that angles can be unwrapped.
    Returns None if the vectors do not change with position, or change in another way.
    """
    samples = samples.cpu().double()
    origin = samples[:, :1].expand_as(samples)
    change = float((samples - origin).norm())
    if change <= _MIN_CHANGE * float(samples.norm()):
        return None

    squares = samples.square() - origin.square()

    def length_error(pairing: tuple[bool, int, int]) -> float:
        first, second = _pairs(*pairing)
        error = squares.clone()
        error[..., first] = error[..., second] = (squares[..., first] + squares[..., second]) / 2
        return float(error.norm())

    # Only the right pairs keep their lengths.
    interleaved, offset, count = min(_pairings(samples.shape[2]), key=length_error)
    first, second = _pairs(interleaved, offset, count)
    points = torch.complex(samples[..., first], samples[..., second])
    angles = (points * points[:, :1].conj()).sum(0).angle()
    frequencies = torch.zeros(count, dtype=torch.float64)
    for position, angle in zip(positions[1:], angles[1:], strict=True):
        frequencies += ((angle - position * frequencies + tau / 2) % tau - tau / 2) / position

    rope = Rope(interleaved, offset, tuple(frequencies.tolist()))
    angles = torch.outer(torch.tensor(positions, dtype=torch.float64), frequencies)
    unexplained = float((samples - _turn(origin, rope, angles.cos(), angles.sin())).norm())
    return rope if unexplained <= _MAX_UNEXPLAINED * change else None


def _pairings(width: int) -> Iterator[tuple[bool, int, int]]:
    """Candidates as (interleaved, offset, pairs). Unrotated neighbours are just pairs of frequency zero."""
    yield True, 0, width // 2
    for count in range(width // 2, 0, -1):
        for offset in {0, width - 2 * count}:
            yield False, offset, count

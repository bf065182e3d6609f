"""Whether loaded weights are a checkpoint's, though loading casts tensors, renames some and fuses experts."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from kvcompress.core.identity import RUN_LENGTH, Sample

Samples = Mapping[str, Sample]

_EXPERTS_CHECKED = 8


def expert_openings(shape: torch.Size) -> torch.Tensor:
    """The places of the first values of some experts, in a flattened `[experts, rows, columns]` tensor."""
    size = shape[1:].numel()
    return (torch.tensor(_experts(shape[0]))[:, None] * size + torch.arange(min(RUN_LENGTH, size))).flatten()


def is_loaded_from(stored: Samples, loaded: Samples, openings: Samples, prefix: str) -> bool:
    """`openings` are the samples at `expert_openings`. Loading may put the base model's `prefix` before a name."""
    named = {key: key if key in stored else key.removeprefix(f"{prefix}.") for key in loaded}
    # A tensor keeps its layer's and expert's numbers, whatever else happens to its name.
    unclaimed: dict[tuple[int, ...], list[Sample]] = defaultdict(list)
    for key in stored.keys() - named.values():
        unclaimed[_numbers(key)].append(stored[key])

    def is_fused(key: str) -> bool:
        experts = _experts(openings[key].shape[0])
        return all(
            any(_equal(part.values[: len(values)], values) for part in unclaimed[*_numbers(key), expert])
            for expert, values in zip(experts, openings[key].values.view(len(experts), -1), strict=True)
        )

    for key, sample in loaded.items():
        candidates = [stored[named[key]]] if named[key] in stored else unclaimed[_numbers(key)]
        found = any(part.shape == sample.shape and _equal(part.values, sample.values) for part in candidates)
        if not found and not (named[key] not in stored and key in openings and is_fused(key)):
            return False
    return True


def _experts(count: int) -> list[int]:
    return sorted({number * (count - 1) // (_EXPERTS_CHECKED - 1) for number in range(_EXPERTS_CHECKED)})


def _numbers(key: str) -> tuple[int, ...]:
    return tuple(int(part) for part in key.split(".") if part.isdecimal())


def _equal(stored: torch.Tensor, loaded: torch.Tensor) -> bool:
    return stored.to(loaded.dtype).float().equal(loaded.float())

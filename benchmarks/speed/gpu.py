"""The rows for Transformers and for paged copies, on a GPU."""

from collections.abc import Iterator

import torch

from benchmarks.speed import first_token, paged
from benchmarks.speed.measuring import Row, Unavailable
from benchmarks.speed.workload import Workload


def measure(workload: Workload) -> Iterator[Row]:
    if not torch.cuda.is_available():
        raise Unavailable("there is no GPU")
    yield from first_token.measure(workload, "cuda")
    yield from paged.measure(workload, "cuda")

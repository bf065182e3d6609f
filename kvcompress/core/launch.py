"""Whether this process is one of several that torchrun started."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    size: int


def launched_as() -> Launch | None:
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys():
        return None
    return Launch(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def is_first_rank() -> bool:
    """Only it reports, and writes what all ranks have alike."""
    launch = launched_as()
    return launch is None or launch.rank == 0

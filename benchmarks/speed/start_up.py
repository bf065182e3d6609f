"""The commands that must be quick, beside the import that they avoid."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import kvcompress as kvc
from benchmarks.speed.measuring import Row, faster, take_turns
from benchmarks.speed.workload import Workload


def python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True).stderr


def measure(workload: Workload) -> Iterator[Row]:
    cache, file, folder = workload.cache(), workload.folder() / "cache.kvc", workload.folder()
    kvc.save(cache, file)
    with kvc.Store(folder) as store:
        store.put(cache)
    commands = {"--help": ["--help"], "inspect": ["inspect", file], "store stats": ["store", "stats", folder]}
    runs = [partial(python, "-m", "kvcompress", *arguments) for arguments in commands.values()]
    torch, *times = take_turns(workload.turns, partial(python, "-c", "import torch"), *runs)
    for (name, arguments), ours in zip(commands.items(), times, strict=True):
        imported = {
            line.split()[-1] for line in python("-X", "importtime", "-m", "kvcompress", *arguments).splitlines()
        }
        row = faster(f"`kvcompress {name}`", "importing torch", ours, torch, None)
        row.target, row.met = "never imports torch", "torch" not in imported
        yield row

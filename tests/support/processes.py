"""Real processes that start at once, since they are forked from a server that has imported torch and Transformers.

They skip `atexit` and share a hash seed. A test of imports, of hashing or of exiting needs `subprocess`.
"""

import gc
import multiprocessing.context
import os
import runpy
import subprocess
import sys
import threading
import types
from contextlib import ExitStack
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pytest
import torch

_starting = threading.Lock()


def search_path():
    """A PYTHONPATH on which `support` is found."""
    return os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))


class Process(multiprocessing.context.ForkServerProcess):
    """Like a spawned one, it has its parent's variables and process group, and random numbers of its own."""

    def start(self):
        forkserver.set_forkserver_preload(["support.preload"])
        with _starting, pytest.MonkeyPatch.context() as patch:
            self._environment = dict(os.environ)
            patch.setenv("PYTHONPATH", search_path())
            patch.setenv("OMP_NUM_THREADS", "1")
            forkserver.ensure_running()
        self._group = os.getpgrp()
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self._environment)
        os.setpgid(0, self._group)
        torch.seed()
        np.random.seed()
        if "vllm" in sys.modules:
            fork_instead_of_spawning()
            gc.collect = lambda *_: 0  # vLLM's would take most of this short life
        super().run()


def fork_instead_of_spawning():
    """For vLLM's engines and workers."""
    multiprocessing.context.SpawnContext.Process = Process


def _as_python(arguments, variables, streams, own_group):
    os.environ.update(variables)
    if own_group:
        os.setpgid(0, 0)
    for number, stream in streams.items():
        os.dup2(stream.fileno(), number)
        stream.close()
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    first, *rest = arguments
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(first).parent))
        runpy.run_path(first, run_name="__main__")


def start(*arguments, variables=(), stdin=None, stdout=None, stderr=None, own_group=False):
    """As `python ARGUMENTS`, which are a script, `-m` or `-c`. The caller must wait for it or kill it."""
    with ExitStack() as stack:
        streams = {
            number: stack.enter_context(Connection(os.dup(file.fileno())))
            for number, file in enumerate([stdin, stdout, stderr])
            if file
        }
        process = Process(target=_as_python, args=(list(map(str, arguments)), dict(variables), streams, own_group))
        process.start()
    return process


def run_together(arguments, variables_of_each, check=True, timeout=600):
    """Their joined output, and the status of the first that fails, which ends the others."""
    with TemporaryFile("a+") as out, TemporaryFile("a+") as err:
        running, status = [], 0
        try:
            for variables in variables_of_each:
                running.append(start(*arguments, variables=variables, stdout=out, stderr=err))
            while running and not status:
                ended = wait([process.sentinel for process in running], timeout)
                assert ended, f"{arguments} never ended"
                process = next(process for process in running if process.sentinel in ended)
                process.join()
                running.remove(process)
                status = process.exitcode
        finally:
            for process in running:
                process.kill()
                process.join()
        out.seek(0)
        err.seek(0)
        done = subprocess.CompletedProcess(arguments, status, out.read(), err.read())
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done


def python(*arguments, check=True):
    return run_together(arguments, [{}], check)

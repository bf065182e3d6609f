"""Work on other threads, also while the interpreter is exiting, when writes still finish and executors refuse."""

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from kvcompress.core.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each frame holds the GIL for a while, so more threads than this gain little.
_MOST_THREADS = 8


def thread_count() -> int:
    """For coding frames: `KVCOMPRESS_THREADS`, or else as many as torch would use."""
    import torch

    if not (given := os.environ.get("KVCOMPRESS_THREADS")):
        return min(torch.get_num_threads(), _MOST_THREADS)
    if not (re.fullmatch("[0-9]{1,4}", given) and int(given)):
        raise UsageError(f"KVCOMPRESS_THREADS is {given!r}, but must be a positive integer")
    return int(given)


def map_in_threads(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map`, in order, taking items only a little ahead. No work is still running once it has ended or raised."""
    if threads == 1:
        yield from map(work, items)
        return
    pool, running = ThreadPoolExecutor(threads, "kvcompress"), deque[Future[Result]]()
    try:
        for item in items:
            try:
                running.append(pool.submit(work, item))
            except RuntimeError:
                running.append(in_background(partial(work, item)))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)
        pool.shutdown()


def in_background(work: Callable[[], Result], *, finish_before_exit: bool = False) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="kvcompress", daemon=not finish_before_exit).start()
    except RuntimeError:  # some Pythons start no thread while exiting
        run()
    return future

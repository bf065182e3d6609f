"""The queue of background writes, bounded in bytes."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvcompress.core.threads import in_background
from kvcompress.storage.keys import Chain


class Job(NamedTuple):
    run: Callable[[], None]
    # The first entry that the job stores, by its chain and end. A reader of that entry waits for the job.
    chain: Chain | None = None
    end: int = 0


class WriteQueue:
    """Runs jobs in order. Its thread lives only while there are some, and the interpreter waits for it at exit."""

    def __init__(self, limit: int, on_failure: Callable[[Exception], None]) -> None:
        self.limit, self.bytes = limit, 0
        self._on_failure = on_failure
        self._jobs: deque[tuple[Job, int]] = deque()  # with their sizes; the first is running
        self._finished = 0
        self._changed = threading.Condition()

    def submit(self, size: int, make: Callable[[], Job], block: bool, overfill: bool = False) -> bool:
        """Calls `make` only once there is room, so the copies that it makes are within the bound too.

        A job larger than the whole queue goes in alone. Returns False if there is no room and `block` is not set.
        """
        with self._changed:
            if not overfill and not self._changed.wait_for(
                lambda: not self.bytes or self.bytes + size <= self.limit, None if block else 0
            ):
                return False
            self.bytes += size
        try:
            job = make()
        except BaseException:
            with self._changed:
                self.bytes -= size
                self._changed.notify_all()
            raise
        with self._changed:
            self._jobs.append((job, size))
            idle = len(self._jobs) == 1
        if idle:
            in_background(self._drain, finish_before_exit=True)
        return True

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.bytes < self.limit)

    def wait(self, chain: Chain | None = None, timeout: float | None = None) -> bool:
        """Waits for the jobs that are queued now: all, or those that store a part of `chain`."""
        with self._changed:
            places = [
                place
                for place, (job, _) in enumerate(self._jobs, 1)
                if chain is None or (job.chain is not None and job.chain.agrees_with(chain, job.end))
            ]
            target = self._finished + max(places, default=0)
            return self._changed.wait_for(lambda: self._finished >= target, timeout)

    def _drain(self) -> None:
        while True:
            try:
                self._jobs[0][0].run()
            except Exception as error:
                self._on_failure(error)
            with self._changed:
                self.bytes -= self._jobs.popleft()[1]
                self._finished += 1
                self._changed.notify_all()
                if not self._jobs:
                    return

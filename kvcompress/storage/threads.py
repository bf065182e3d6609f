"""Work on another thread. An executor would refuse it once the interpreter is exiting, when writes still finish."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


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

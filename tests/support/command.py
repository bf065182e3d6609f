"""Runs the command line in this process, which saves importing torch for each call."""

import contextlib
import io
import signal
import sys
from typing import NamedTuple
from unittest import mock

from kvcompress.cli import main
from kvcompress.core.progress import log


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    handler = signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.object(sys, "argv", ["kvcompress", *map(str, arguments)]),
        mock.patch.multiple(log, handlers=[], propagate=True, level=log.level),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
        finally:
            signal.signal(signal.SIGTERM, handler)
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    result = run(*arguments)
    assert result.status == 0, result.err
    return result.out

import errno
import logging
import os
from types import SimpleNamespace

import pytest

import kvcompress as kvc
from kvcompress.codecs.transform import checkpoint, fitting
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.core import progress

SMALL = {"samples": 4, "sample_tokens": 48, "group_layers": 1}
WORK = {"add": Statistics, "fit": Statistics, "_measure": fitting}


class Killed(BaseException):
    pass


@pytest.fixture
def calls(monkeypatch, home):
    """Counts each kind of work, and kills the run before the call that `calls["until"]` names."""
    monkeypatch.setattr(checkpoint, "_LEAST_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_WORK_PER_WRITE", 0)
    counts = dict.fromkeys(WORK, 0)

    def watched(name, work):
        def call(*arguments):
            if counts.get("until") == (name, counts[name]):
                del counts["until"]
                raise Killed
            counts[name] += 1
            return work(*arguments)

        return call

    for name, owner in WORK.items():
        monkeypatch.setattr(owner, name, watched(name, getattr(owner, name)))
    return counts


def killed(calls, until, *arguments, **options):
    calls.update(dict.fromkeys(WORK, 0), until=until)
    with pytest.raises(Killed):
        kvc.calibrate(*arguments, **SMALL | options)


def checkpoints(home):
    return sorted(home.glob("calibrations/*/*"))


@pytest.mark.parametrize("until", [("add", 3), ("fit", 1), ("_measure", 2)])
def test_a_killed_calibration_repeats_nothing_and_gives_the_same_profile(until, calls, tiny, tokenizer, home):
    whole, all_work = kvc.calibrate(tiny, tokenizer, **SMALL), dict(calls)
    killed(calls, until, tiny, tokenizer)
    assert sum(path.name.startswith("sums") for path in checkpoints(home)) == 1
    assert kvc.calibrate(tiny, tokenizer, **SMALL).id == whole.id
    assert calls == all_work and not checkpoints(home)


@pytest.mark.parametrize("change", [{"seed": 1}, {"texts": "Another text. " * 40}, {"group_layers": 2}])
def test_another_calibration_neither_takes_nor_removes_a_checkpoint(change, calls, tiny, tokenizer, home):
    killed(calls, ("add", 3), tiny, tokenizer)
    left = checkpoints(home)
    kvc.calibrate(tiny, tokenizer, **SMALL | change)
    assert calls["add"] == 3 + 4 and checkpoints(home) == left


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_checkpoint_that_was_cut_short_or_zeroed_is_done_again(is_padded, calls, tiny, tokenizer, home, caplog):
    whole = kvc.calibrate(tiny, tokenizer, **SMALL)
    killed(calls, ("add", 3), tiny, tokenizer)
    (path,) = checkpoints(home)
    size = path.stat().st_size
    os.truncate(path, size // 2)
    if is_padded:
        os.truncate(path, size)
    assert kvc.calibrate(tiny, tokenizer, **SMALL).id == whole.id
    assert calls["add"] == 3 + 4 and "cannot be read" in caplog.text


def test_a_full_disk_costs_only_the_checkpoints(calls, tiny, tokenizer, monkeypatch, caplog):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoint, "whole_output", full)
    assert kvc.calibrate(tiny, tokenizer, **SMALL).info.has_presets
    assert caplog.text.count("No space left") == 1


def test_a_log_is_told_the_time_left(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvcompress")
    clock = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    for _ in progress.track(range(6), "Reading", 6):
        clock[0] += 45
    assert caplog.messages == ["Reading: 2 of 6, about 3 min left.", "Reading: 4 of 6, about 2 min left."]

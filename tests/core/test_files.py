import signal
from pathlib import Path

import pytest

from kvcompress import InputError, UsageError
from kvcompress.core.files import read_text, whole_output, whole_outputs
from kvcompress.core.signals import exiting_on_signals


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_the_same_in_any_marked_encoding(encoding, tmp_path):
    (tmp_path / "text").write_bytes("Grüße\r\n长江\n".encode(encoding))
    assert read_text(tmp_path / "text") == "Grüße\r\n长江\n"


@pytest.mark.parametrize(("encoding", "message"), [("cp1252", r"not UTF-8 text \(line 2\)"), ("utf-16-le", "UTF-")])
def test_text_in_an_unmarked_encoding_is_not_guessed(encoding, message, tmp_path):
    (tmp_path / "text").write_bytes("one\nGrüße".encode(encoding))
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "text")


def test_an_interruption_leaves_nothing_and_loses_nothing(tmp_path):
    (tmp_path / "old").write_text("kept")
    with pytest.raises(KeyboardInterrupt), whole_outputs() as outputs:
        outputs.stage(tmp_path / "old").write_text("new")
        outputs.stage(tmp_path / "a" / "b" / "new").write_text("new")
        raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert (tmp_path / "old").read_text() == "kept"


def test_an_output_never_replaces_a_folder(tmp_path):
    with pytest.raises(UsageError, match="is a folder"), whole_output(tmp_path):
        pass


def test_a_signal_never_leaves_half_of_a_set_of_outputs(tmp_path, monkeypatch):
    def replace_and_signal(path, target, replace=Path.replace):
        replace(path, target)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Path, "replace", replace_and_signal)
    with pytest.raises(SystemExit), exiting_on_signals(), whole_outputs() as outputs:
        outputs.stage(tmp_path / "a"), outputs.stage(tmp_path / "b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]

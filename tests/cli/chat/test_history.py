import stat

from outlast.cli.chat.terminal import history
from outlast.cli.chat.terminal.history import MAX_ENTRIES, PrivateHistory


def test_the_file_is_private_and_other_lines_are_passed_over(tmp_path):
    kept = PrivateHistory(path := tmp_path / "new" / "history")
    kept.store_string("two\nlines \udce9")
    assert path.read_text() == '{"version": 1, "text": "two\\nlines \\udce9"}\n'
    with path.open("ab") as file:
        file.write(b'{"version": 2, "text": "later"}\n{"vers\n\xff\n[]\n')
    kept.store_string("last")
    assert list(PrivateHistory(path).load_history_strings()) == ["last", "two\nlines \udce9"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_file_is_bounded(tmp_path):
    kept = PrivateHistory(path := tmp_path / "history")
    for number in range(2 * MAX_ENTRIES + 1):
        kept.store_string(str(number))
    assert list(kept.load_history_strings()) == [str(2 * MAX_ENTRIES - age) for age in range(MAX_ENTRIES)]
    assert (path.read_text().count("\n"), stat.S_IMODE(path.stat().st_mode)) == (MAX_ENTRIES, 0o600)


def test_a_file_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "warn_once", (warnings := []).append)
    kept = PrivateHistory(tmp_path)
    kept.store_string("text")
    assert list(kept.load_history_strings()) == []
    assert "is not kept" in warnings[0]

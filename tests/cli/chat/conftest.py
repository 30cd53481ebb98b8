import io

import pytest

from outlast.__main__ import main
from tests.support.terminal import scripted_server


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def script():
    with scripted_server() as running:
        yield running


@pytest.fixture
def piped(monkeypatch, capsys):
    """Runs the command in this process with lines on its stdin, and returns what it has printed."""

    def run(lines, *words):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        main(["chat", *map(str, words)])
        return capsys.readouterr()

    monkeypatch.setattr("outlast.cli.main.keep_torch_out", lambda: None)
    return run

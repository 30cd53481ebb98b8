import subprocess
import sys

import pytest

from outlast.cli.chat import with_images
from tests.support import SMALL_REAL_MODEL
from tests.support.vision import noise, saved


@pytest.mark.slow
def test_a_conversation_remembers_and_survives_a_line_that_is_too_long():
    lines = ["My name is Ada. Say hello.", "word " * 500, "", "What is my name?", "/exit", "never read"]
    command = [sys.executable, "-m", "outlast", "chat", SMALL_REAL_MODEL, "--temperature=0", "--max-tokens=12"]
    result = subprocess.run([*command, "--max-model-len=256"], input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0
    assert "Ada" in result.stdout.splitlines()[-1]
    assert "maximum context length is 256" in result.stderr
    assert "INFO" not in result.stdout


def test_paths_as_they_are_typed_and_dragged(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("cat.png", "my cat.JPG", "Ada's cat.png", "notes"):
        (tmp_path / name).write_text(name)
    (tmp_path / "scan").write_bytes(scan := saved(noise(2, 2)))
    lines = {
        "This (cat.png) and `my cat.JPG`": (["cat.png", "my cat.JPG"], "This () and"),
        f"file://{tmp_path}/my%20cat.JPG": (["my cat.JPG"], "Describe this image."),
        "What is ./notes for?": ([], "What is ./notes for?"),
        "cat.png": (["cat.png"], "Describe this image."),
        "my cat.JPG": (["my cat.JPG"], "Describe this image."),
        "What's in cat.png?": (["cat.png"], "What's in ?"),
        f"'{tmp_path}/my cat.JPG' isn't \"cat.png\"": (["my cat.JPG", "cat.png"], "isn't"),
        r"my\ cat.JPG or 'Ada'\''s cat.png'": (["my cat.JPG", "Ada's cat.png"], "or"),
        "Read my notes on dog.png": ([], "Read my notes on dog.png"),
    }
    for line, expected in lines.items():
        *images, text = with_images(line)
        assert ([part["image"].decode() for part in images], text["text"]) == expected
    assert with_images("Look at ./scan")[0]["image"] == scan
    assert "There is no file 'dog.png'" in capsys.readouterr().err

"""Each example, as its reader would run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.launch import free_port
from tests.support.vision import disc

pytestmark = pytest.mark.exhaustive

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("chat_with_images.py red.png", "red"),
        ("dataset_of_images.py red.png blue.png", "blue.png: blue"),
        ("server_on_a_laptop.sh {port}", "paris"),
        ("second_question.py", "rome"),
        ("answer_keeps_its_end.py", "help"),
        ("outlive_a_kill.py", "workers replaced: 1"),
    ],
)
def test_example(tmp_path, words, expected):
    for colour in ("red", "blue"):
        disc(colour).save(tmp_path / f"{colour}.png")
    name, *arguments = words.format(port=free_port()).split()
    command = ["sh" if name.endswith(".sh") else sys.executable, EXAMPLES / name, *arguments]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    typed = "What shape is it?\nAnd what colour?\n"
    assert expected in subprocess.check_output(command, cwd=tmp_path, env=env, input=typed, text=True).lower()

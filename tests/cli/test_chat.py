import subprocess
import sys

import pytest

from tests.support import SMALL_REAL_MODEL


@pytest.mark.slow
def test_a_conversation_remembers_and_survives_a_line_that_is_too_long():
    lines = ["My name is Ada. Say hello.", "word " * 500, "", "What is my name?", "/exit", "never read"]
    command = [sys.executable, "-m", "outlast", "chat", SMALL_REAL_MODEL, "--temperature=0", "--max-tokens=12"]
    result = subprocess.run([*command, "--max-model-len=256"], input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0
    assert "Ada" in result.stdout.splitlines()[-1]
    assert "maximum context length is 256" in result.stderr
    assert "INFO" not in result.stdout

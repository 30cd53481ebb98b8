"""A real disk that fills up or turns read-only: a small tmpfs, in a mount namespace that ends with the test."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from outlast import LLM, InvalidInputError
from outlast.common.disk_cache import drop_blocks
from tests.disk_cache.programs import count, prompt, run
from tests.support import wait_until

UNSHARE = ["unshare", "--map-root-user", "--mount"]


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def nearly_full(model, state):
    mount("-t", "tmpfs", "-o", "size=1m", "tmpfs", state)
    answers = []
    for _ in range(2):
        with LLM(model, state_dir=state) as llm:
            answers.append(run(llm, prompt(1, 2000)))
    assert (answers[0][0], 0 < answers[1][1] < 1500) == (answers[1][0], True)
    assert shutil.disk_usage(state).free >= 0.09 * 2**20


def out_of_inodes(model, state):
    mount("-t", "tmpfs", "-o", "size=64m,nr_inodes=20", "tmpfs", state)
    with LLM(model, state_dir=state) as llm:
        expected, _ = run(llm, prompt(1))
    with LLM(model, state_dir=state) as llm:
        answer, cached = run(llm, prompt(1))
        assert (answer, 0 < cached < 288) == (expected, True)
        assert llm.reset_prefix_cache()


def read_only(model, state):
    with LLM(model, state_dir=state, kv_cache_memory_bytes=200_000) as llm:
        expected, _ = run(llm, prompt(1))
        wait_until(lambda: count(state, "blocks") == 19)
        for room in ("caches", "salts"):
            mount("--bind", "-o", "ro", state / room, state / room)
        run(llm, prompt(2))
        assert run(llm, prompt(1)) == (expected, 288)
        assert not llm.reset_prefix_cache()
        assert run(llm, prompt(1)) == (expected, 0)
        with pytest.raises(OSError, match="Read-only"):
            drop_blocks(llm._engine.settings.state_folder, "")
    with pytest.raises(InvalidInputError, match="cannot be used: Read-only"):
        LLM(model, state_dir=state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "logged"),
    [
        pytest.param(nearly_full, "too much for disk_cache_bytes or the disk", marks=pytest.mark.exhaustive),
        (out_of_inodes, "cannot be written to state_dir: No space left"),
        pytest.param(read_only, "cannot be written to state_dir: Read-only", marks=pytest.mark.exhaustive),
    ],
)
def test_a_bad_disk_costs_only_speed(tiny, tmp_path, program, logged):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", tmp_path]).returncode:
        pytest.skip("this machine allows no private mounts")
    command = [*UNSHARE, sys.executable, "-m", "tests.disk_cache.test_bad_disks", program.__name__, tiny, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert logged in done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))

"""Measures this machine's peak memory bandwidth and integer throughput, on all of its cores."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from outlast.common.machine import usable_cores


class Ceilings(NamedTuple):
    """Bytes per second for `read`, and operations per second for the others."""

    read: float
    int16: float
    int8: float

    def __str__(self) -> str:
        return f"reads {self.read / 1e9:.1f} GB/s, int16 {self.int16 / 1e9:.0f} GOP/s, int8 {self.int8 / 1e9:.0f} GOP/s"


@functools.cache
def _program() -> tuple[Path, object]:
    """Compiles the program. Its folder lasts as long as the second value."""
    folder = tempfile.TemporaryDirectory()
    program, source = Path(folder.name, "ceilings"), Path(__file__).with_suffix(".cpp")
    flags = ["-std=c++20", "-O3", "-march=native", "-pthread"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    return program, folder


def measure() -> Ceilings:
    return Ceilings(*map(float, subprocess.check_output([_program()[0], str(usable_cores())]).split()))


if __name__ == "__main__":
    print(measure())

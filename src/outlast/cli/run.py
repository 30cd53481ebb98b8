"""`outlast run`: runs a command in which `vllm` is Outlast. Only that command's environment changes."""

import os
import sys
from pathlib import Path
from typing import NoReturn

_COMPAT = Path(__file__).parents[1] / "compat"


def run(command: list[str]) -> NoReturn:
    def prefixed(name: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    environment = os.environ | {
        "PYTHONPATH": prefixed("PYTHONPATH", _COMPAT / "site"),
        "PATH": prefixed("PATH", _COMPAT / "bin", Path(sys.executable).parent),  # `python` must have Outlast
        "OUTLAST_PYTHON": sys.executable,
    }
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"outlast run: cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        sys.exit(127)

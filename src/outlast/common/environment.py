"""Settings from environment variables. An empty variable counts as unset."""

import os
import re
import sys
from typing import Any

from outlast.common import checks, machine


def for_children() -> dict[str, str]:
    """The environment for a Python subprocess, which must import the same modules as this process."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",  # a second spinning thread pool would slow the kernels' pool
    }


def flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def positive_number(name: str) -> float | None:
    """Reads a positive number. Zero counts as unset, as in vLLM."""
    if not (text := os.environ.get(name)):
        return None
    try:
        return checks.number(name, float(text), 0) or None
    except ValueError:
        checks.refuse(name, "a positive number", text)


def cpu_list(name: str) -> tuple[int, ...]:
    """Parses a CPU list such as "0-3,8", ignoring other ranks' lists after a "|". An empty result means any CPU."""
    text = os.environ.get(name, "").partition("|")[0].replace(" ", "")
    if text in ("", "all", "auto", "nobind"):
        return ()
    spans = [re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part) for part in text.split(",")]
    cpus = {cpu for span in spans if span for cpu in range(int(span[1]), int(span[2] or span[1]) + 1)}
    if not (all(spans) and cpus):
        checks.refuse(name, "a list of CPUs such as 0-3,8", text)
    if not (cpus := cpus & machine.allowed_cpus()):
        checks.refuse(name, "CPUs that this process may use", text)
    return tuple(sorted(cpus))


def keep_torch_out() -> None:
    """Stops transformers from importing PyTorch, which costs seconds and 200 MB and which only a worker needs."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

"""What the self-check found on a GPU, and the folder in which that is kept from one start to the next."""

import contextlib
import os
import tempfile
from pathlib import Path

import msgspec

_FOLDER = "outlast/gpu-checks-v1"  # another format gets another folder


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """A part is a Triton kernel, or a mechanism such as CUDA graphs. Each has a plain path that can replace it."""

    failed: dict[str, str] = {}  # by part: what it did, as in "it crashed"
    passed: dict[str, float] = {}  # by part: its largest relative error
    machine: str = ""  # the GPU, the driver and the libraries; empty until the check has ended
    model: str = ""
    working_bytes: int = 0  # the peak of the largest step, or 0 if it was not measured


def path_of(key: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), _FOLDER, f"{key}.json")


def read(path: Path) -> Verdict | None:
    try:
        verdict = msgspec.json.decode(path.read_bytes(), type=Verdict)
    except (OSError, msgspec.DecodeError):
        return None
    return verdict if verdict.machine else None


def write(path: Path, verdict: Verdict) -> None:
    """Without a writable folder, every start checks again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(msgspec.json.encode(verdict))
        os.replace(draft.name, path)


def stored() -> dict[Path, Verdict]:
    return {path: verdict for path in sorted(path_of("").parent.glob("*.json")) if (verdict := read(path))}

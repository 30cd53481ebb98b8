"""What the self-check found on a GPU, and the folder in which that is kept from one start to the next."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import msgspec

_FOLDER = "outlast/gpu-checks-v1"  # another format gets another folder

Kernel: TypeAlias = Literal[
    "add_norm",
    "activate",
    "soft_cap",
    "rotate_and_store",
    "store_latents",
    "attention",
    "experts",
    "convolve",
    "selective_scan",
    "delta_rule",
    "quantized_matmul",
    "dequantize",
    "sample",
]
Part: TypeAlias = Literal[Kernel, "graphs", "pdl", "kept_memory"]
"""What is checked: a Triton kernel, or a mechanism such as CUDA graphs. Each has a plain path that can replace it."""

PARTS: tuple[Part, ...] = get_args(Part)


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    failed: dict[Part, str] = {}  # why, as a clause
    passed: dict[Part, float] = {}  # the largest relative error
    machine: str = ""  # the GPU, the driver and the libraries; empty until the check has ended
    model: str = ""
    step_bytes: int = 0  # the peak of the largest step, or 0 if it was not measured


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

"""Finds tensors in `pytorch_model.bin` files. PyTorch opens them in a subprocess, which keeps it out of this one."""

import importlib.machinery
import subprocess
import sys
from collections.abc import Iterable

import msgspec

from outlast.common import environment
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import StoredTensor
from outlast.models.loading.tensor_files import HOW_TO_CONVERT, refuse_lfs_pointer


def require_torch(name: str) -> None:
    """Refuses the pickles of the model called `name`, unless PyTorch is installed."""
    # importlib.util.find_spec would look in sys.modules, where the `outlast` command blocks torch.
    if not importlib.machinery.PathFinder.find_spec("torch"):
        raise InvalidInputError(
            f"{name} has its weights in a pickle, which only PyTorch reads: `pip install torch`, or on a machine that "
            f"has it, {HOW_TO_CONVERT}.",
            "model",
        )


def index_pickles(paths: Iterable[str]) -> dict[str, StoredTensor]:
    paths = list(paths)
    for path in paths:
        try:
            with open(path, "rb") as file:
                refuse_lfs_pointer(path, file.peek())
        except OSError as error:
            raise InvalidInputError(f"{path} cannot be read: {error.strerror or error}.", "model") from None
    require_torch(paths[0])
    command = [sys.executable, "-P", "-m", "outlast.models.loading.pickle_layout", *paths]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment.for_children())
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise InvalidInputError(f"PyTorch failed while opening {paths[0]} ({cause}).", "model")
    answer: dict[str, StoredTensor] | str
    answer = msgspec.json.decode(done.stdout.splitlines()[-1], type=dict[str, StoredTensor] | str)
    if isinstance(answer, str):
        raise InvalidInputError(answer, "model")
    return answer

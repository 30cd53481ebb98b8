"""Has a subprocess size a model as its worker would, without its weights."""

import subprocess
import sys

import msgspec

from outlast.common import environment
from outlast.common.errors import EngineDeadError
from outlast.common.ipc.messages import ModelProfile, Refusal
from outlast.common.ipc.worker_config import WorkerConfig


def profiles_of(config: WorkerConfig, *, is_timed: bool, extra_bytes: int = 0) -> list[ModelProfile] | Refusal:
    """Returns the model's profile and its draft model's, or why it is refused. The device gets `extra_bytes` more."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "outlast.worker.loading.profiling"],
        input=msgspec.msgpack.encode((config, is_timed, extra_bytes)),
        stdout=subprocess.PIPE,
        env=environment.for_children(),
        process_group=0,  # or Ctrl-C would make it print a traceback
    )
    if done.returncode:
        raise EngineDeadError(f"Sizing the model ended with status {done.returncode}.")
    answer: list[ModelProfile] | Refusal = msgspec.msgpack.decode(done.stdout, type=list[ModelProfile] | Refusal)
    return answer

"""Has a subprocess size a model as its worker would, without its weights."""

import msgspec

from outlast.common.ipc import one_shot
from outlast.common.ipc.messages import ModelProfile, Refusal
from outlast.common.ipc.worker_config import WorkerConfig


def profiles_of(config: WorkerConfig, *, is_timed: bool, extra_bytes: int = 0) -> list[ModelProfile] | Refusal:
    """Returns the model's profile and its draft model's, or why it is refused. The device gets `extra_bytes` more."""
    reply = one_shot.ask("outlast.worker.loading.profiling", (config, is_timed, extra_bytes), "Profiling the model")
    answer: list[ModelProfile] | Refusal = msgspec.msgpack.decode(reply, type=list[ModelProfile] | Refusal)
    return answer

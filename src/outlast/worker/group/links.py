"""What ranks say to each other on their sockets, and how a rank behaves once it has lost another."""

import contextlib
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct
from torch import Tensor

from outlast.backends.torch.collectives import Collectives
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.worker_config import Adapter

_LINGER_S = 3.0


class Offer(Struct, tag=True):
    """What a rank has loaded, and what it has room for. The leader answers with what holds for the group."""

    identity: bytes
    verdict: Verdict
    blocks: int
    state_slots: int
    device: str  # in the leader's answer, "" if the ranks' devices differ


class Forward(Struct, tag=True):
    """A forward pass. `buffers` are the bytes of `Batch.used`."""

    extent: tuple[int, int, int]
    buffers: list[bytes]


class Adapt(Struct, tag=True):
    adapter: Adapter
    slot: int


class Adapted(Struct, tag=True):
    error: str | None = None


Message: TypeAlias = Offer | Forward | Adapt | Adapted
_MESSAGES = msgspec.msgpack.Decoder(Message)


@contextlib.contextmanager
def yielding_to_the_cause() -> Iterator[None]:
    """An error in talking to a rank usually means that it has died. The engine should see that death, not this one."""
    try:
        yield
    except (OSError, EOFError, RuntimeError):
        time.sleep(_LINGER_S)
        raise


class Link:
    """Both directions block."""

    def __init__(self, fd: int) -> None:
        self._connection = Connection(fd)

    def send(self, message: Message) -> None:
        with yielding_to_the_cause():
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self) -> Any:
        with yielding_to_the_cause():
            return _MESSAGES.decode(self._connection.recv_bytes())

    def has_message(self, within_s: float) -> bool:
        return self._connection.poll(within_s)


class YieldingCollectives:
    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def all_reduce(self, x: Tensor) -> None:
        with yielding_to_the_cause():
            self._collectives.all_reduce(x)

    def broadcast(self, x: Tensor) -> None:
        with yielding_to_the_cause():
            self._collectives.broadcast(x)

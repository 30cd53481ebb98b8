"""A place where a worker leaves file descriptors for the next worker."""

import contextlib
import os
import socket
from array import array
from collections.abc import Iterator
from typing import NamedTuple

_LABEL_BYTES, _MAX_FDS = 4096, 4


class Shelf(NamedTuple):
    """The two ends of a non-blocking datagram socket pair, which holds one message: a label and descriptors.

    A descriptor in transit keeps its file open for as long as the pair is, so the engine need never receive it.
    """

    inlet: int
    outlet: int

    @classmethod
    def create(cls) -> "Shelf":
        ends = socket.socketpair(type=socket.SOCK_DGRAM)
        for end in ends:
            end.setblocking(False)
        return cls(*(end.detach() for end in ends))

    def put(self, label: bytes, fds: list[int]) -> None:
        self.clear()
        with socket.socket(fileno=os.dup(self.inlet)) as inlet:
            socket.send_fds(inlet, [label], fds)

    @contextlib.contextmanager
    def peek(self) -> Iterator[tuple[bytes, list[int]]]:
        """Lends the label and duplicates of the descriptors. Both are empty if the shelf is."""
        label, fds = b"", array("i")
        with socket.socket(fileno=os.dup(self.outlet)) as outlet, contextlib.suppress(BlockingIOError):
            label, extras, _, _ = outlet.recvmsg(_LABEL_BYTES, socket.CMSG_SPACE(4 * _MAX_FDS), socket.MSG_PEEK)
            fds.frombytes(b"".join(numbers for _, _, numbers in extras))
        try:
            yield label, fds.tolist()
        finally:
            for fd in fds:
                os.close(fd)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.outlet, _LABEL_BYTES)  # a plain read closes the descriptors that came with the label

    def close(self) -> None:
        os.close(self.inlet)
        os.close(self.outlet)

"""A group whose ranks are threads of this process. All but the transport of the collectives is the product's own."""

import contextlib
import socket
import threading
from unittest import mock

from msgspec.structs import replace

from outlast.worker import startup
from outlast.worker.group import links, ranks
from tests.support.rig import new_progress


class _Collectives:
    def __init__(self, rank, posted, barrier):
        self._rank, self._posted, self._barrier = rank, posted, barrier

    def _exchange(self, x, combine):
        self._posted[self._rank] = x.clone()
        self._barrier.wait()
        assert {each.shape for each in self._posted} == {x.shape}
        x.copy_(combine(self._posted))
        self._barrier.wait()

    def all_reduce(self, x):
        self._exchange(x, sum)

    def broadcast(self, x):
        self._exchange(x, lambda posted: posted[0])


@contextlib.contextmanager
def ranks_as_threads():
    """Within the block, `startup.build` starts the followers too."""
    build, threads, sockets, errors, shared = startup.build, [], [], [], {}

    def follow(config, ends):
        try:
            build(config, new_progress(), -1, -1, lambda share: None)
        except (EOFError, threading.BrokenBarrierError):
            pass
        except Exception as error:
            errors.append(error)
            shared["barrier"].abort()
            ends[1].shutdown(socket.SHUT_RDWR)

    def build_all(config, *others):
        shared.update(posted=[None] * config.ranks, barrier=threading.Barrier(config.ranks))
        pairs = [socket.socketpair() for _ in range(1, config.ranks)]
        sockets.extend(pairs)
        for rank, ends in enumerate(pairs, 1):
            own = replace(config, rank=rank, group_fds=(-1, ends[1].dup().detach()), draft=None)
            threads.append(threading.Thread(target=follow, args=(own, ends), daemon=True))
            threads[-1].start()
        return build(replace(config, group_fds=(-1, *(ends[0].dup().detach() for ends in pairs))), *others)

    with (
        mock.patch.object(startup, "build", build_all),
        mock.patch.object(links, "_LINGER_S", 0),
        mock.patch.object(ranks, "ProcessGroup", lambda rank, *args, **kwargs: _Collectives(rank, **shared)),
    ):
        try:
            yield
        finally:
            for ends in sockets:
                ends[0].shutdown(socket.SHUT_RDWR)
            if shared:
                shared["barrier"].abort()
            for thread in threads:
                thread.join()
            for end in (end for ends in sockets for end in ends):
                end.close()
            if errors:
                raise errors[0]

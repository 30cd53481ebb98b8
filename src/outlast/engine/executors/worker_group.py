"""The ranks of a tensor-parallel group, which start, stall and die as one worker."""

import contextlib
import dataclasses
import select
import socket
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from outlast.common.ipc.messages import Loading, Ready, Step
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.machine import memory_file
from outlast.engine.executors.supervisor import Cause, Death
from outlast.engine.executors.worker_process import PersistentMemory, WorkerProcess, inheritable

_FROM_OUTSIDE = (Cause.KILLED, Cause.OUT_OF_MEMORY)


def _for_rank(config: WorkerConfig, rank: int, fds: tuple[int, ...]) -> WorkerConfig:
    if rank:  # rank 0 checks the identity and the files for all
        config = replace(config, draft=None, identity=b"", model=replace(config.model, versions={}))
    return replace(config, rank=rank, group_fds=fds)


class WorkerGroup:
    """Has the interface of a `WorkerProcess`. Commands and reports are rank 0's, and so are the running requests."""

    def __init__(self, memories: Sequence[PersistentMemory], config: WorkerConfig) -> None:
        """Each rank has its own memory. The first one's checkpoint files serve all."""
        self._ranks: list[WorkerProcess] = []
        self._gone: list[WorkerProcess] = []
        self._progress, self.has_vocabulary = memories[0].progress, False
        with contextlib.ExitStack() as on_failure:
            with contextlib.ExitStack() as lent:
                for memory in memories:
                    lent.enter_context(memory.using_spares())
                store, links = lent.enter_context(inheritable(memory_file("ranks"))).fileno(), list[int]()
                for _ in memories[1:]:
                    pair = [lent.enter_context(end) for end in socket.socketpair()]
                    links += (lent.enter_context(inheritable(end.detach())).fileno() for end in pair)
                for rank, memory in enumerate(memories):
                    own = _for_rank(config, rank, (store, links[2 * rank - 1]) if rank else (store, *links[::2]))
                    self._ranks.append(WorkerProcess(memory, own, memories[0].weight_files))
                    on_failure.callback(self._ranks[-1].kill)
            on_failure.pop_all()
        self.pid, self.channel = self._ranks[0].pid, self._ranks[0].channel

    def register(self, poller: "select.poll") -> None:
        for rank in self._ranks:
            rank.register(poller)

    def exchange(self) -> bool:
        self._gone = [rank for rank in self._ranks if not rank.exchange()]
        return not self._gone

    def reports(self) -> Iterator[Step | Loading | Ready]:
        for follower in self._ranks[1:]:
            list(follower.reports())  # which notes a failure
        return self._ranks[0].reports()

    def heartbeat(self, *, starting: bool) -> object:
        """If one rank hangs, the others soon wait for it."""
        return [rank.heartbeat(starting=starting) for rank in self._ranks]

    @property
    def has_ended(self) -> bool:
        return False not in [rank.has_ended for rank in self._ranks]

    def dismiss(self) -> None:
        """A group writes no caches."""

    def kill(self) -> None:
        for rank in self._ranks:
            rank.send_kill()
        for rank in self._ranks:
            rank.kill()

    def disown(self) -> None:
        for rank in self._ranks:
            rank.disown()

    def reap(self) -> Death:
        """A rank that has lost another lingers, so those that are gone are the cause. A kill explains any crash."""
        self.kill()
        return self._as_a_whole({rank: rank.reap() for rank in self._gone})

    def kill_stalled(self, timeout_s: float) -> Death:
        stopped = [rank for rank in self._ranks if rank.is_stopped]
        deaths = {rank: rank.kill_stalled(timeout_s) for rank in stopped or self._ranks}
        self.kill()
        return self._as_a_whole(deaths)

    def _as_a_whole(self, deaths: dict[WorkerProcess, Death]) -> Death:
        rank, death = max(deaths.items(), key=lambda each: (each[1].cause in _FROM_OUTSIDE, bool(each[1].on_trial)))
        names_rank = not death.input_at_fault and (death.cause is not Cause.STALLED or death.on_trial)
        detail = f"{death.detail} (rank {self._ranks.index(rank)})" if names_rank else death.detail
        return dataclasses.replace(death, detail=detail, running_spans=self._progress.spans())

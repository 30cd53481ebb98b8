"""Runs `ReadBlocks` tasks. Threads read and check the files, and only the step's own thread writes to the pools."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from outlast.common.logs import warn_once
from outlast.worker.cache.block_hashes import STATE_GROUP, group_of
from outlast.worker.cache.block_index import BlockCopy
from outlast.worker.disk.block_files import BlockFiles
from outlast.worker.plan import BlocksRead, ReadBlocks, TaskResult

_AHEAD_BYTES = 32 << 20  # being read at a time, which is also the most that one step copies while others decode
_MOST_THREADS = 4
_IDLE_STEP_S = 0.05  # how long a step that computes nothing goes on reading, before it looks for new requests
_PATIENCE_S = 10.0  # for one file, after which computing the prompt is the better bet


class _Started(NamedTuple):
    block_hash: bytes
    block: int
    copy: Future[BlockCopy | None]
    at: float


@dataclass
class _Read:
    waiting: deque[tuple[bytes, int]]
    started: deque[_Started] = field(default_factory=deque)
    missed: set[bytes] = field(default_factory=set)

    @property
    def is_done(self) -> bool:
        return not (self.waiting or self.started)


class BlockReader:
    def __init__(self, files: BlockFiles, threads: int, place_blocks: Callable[[list[int]], None]) -> None:
        """`place_blocks` allocates the pages of KV blocks."""
        self._files, self._place_blocks = files, place_blocks
        self._threads = ThreadPoolExecutor(min(threads, _MOST_THREADS), "outlast-reader")
        self._reads: dict[int, _Read] = {}  # by the task's number

    def run(self, tasks: list[ReadBlocks], *, is_idle: bool) -> list[TaskResult]:
        """Advances a plan's reads, and cancels all others. It waits for the disk only if `is_idle`."""
        if not (tasks or self._reads):
            return []
        earlier, now = self._reads, time.monotonic()
        self._reads = {task.number: earlier.get(task.number) or _Read(deque(task.blocks)) for task in tasks}
        for number in earlier.keys() - self._reads.keys():
            _cancel(earlier[number])
        self._advance()
        while is_idle and (started := self._started()) and not any(read.is_done for read in self._reads.values()):
            if (left_s := now + _IDLE_STEP_S - time.monotonic()) <= 0:
                break
            wait([started[0].copy], left_s)
            self._advance()
        if any(now - each.at > _PATIENCE_S and not each.copy.done() for each in self._started()):
            self._give_up()
        return [read.is_done and BlocksRead(frozenset(read.missed)) for read in self._reads.values()]

    def _started(self) -> list[_Started]:
        return [each for read in self._reads.values() for each in read.started]

    def _advance(self) -> None:
        for read in self._reads.values():
            while read.started and read.started[0].copy.done():
                block_hash, block, future, _ = read.started.popleft()
                if copy := future.result():
                    self._files.groups[group_of(block_hash)].pool.copy_in(block, copy)
                else:
                    read.missed.add(block_hash)
        room = _AHEAD_BYTES - sum(self._files.size_of(each.block_hash) for each in self._started())
        if room < _AHEAD_BYTES // 2:
            return  # pages are cheaper to place in bulk
        blocks = []
        for read in sorted(self._reads.values(), key=lambda read: len(read.waiting)):  # so none waits for a long one
            while read.waiting and room > 0:
                block_hash, block = read.waiting.popleft()
                copy_later = self._threads.submit(self._files.read, block_hash)
                read.started.append(_Started(block_hash, block, copy_later, time.monotonic()))
                room -= self._files.size_of(block_hash)
                blocks += [] if group_of(block_hash) == STATE_GROUP else [block]
        self._place_blocks(blocks)

    def _give_up(self) -> None:
        warn_once(f"The prefix cache in state_dir has not answered for {_PATIENCE_S:g} s, so prompts are computed.")
        self._files.stored.clear()  # until the next scan
        for read in self._reads.values():
            read.missed.update(dict(read.waiting), (each.block_hash for each in read.started))
            _cancel(read)


def _cancel(read: _Read) -> None:
    read.waiting.clear()
    while read.started:
        read.started.pop().copy.cancel()

"""Hands GPU memory from each worker to the next, on the engine's shelves, unless the driver refuses."""

import contextlib
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

import msgspec
import torch
from torch import Tensor

from outlast.backends.cuda.checks.parts import Parts
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.memory import driver
from outlast.common.ipc.shelf import Shelf
from outlast.common.machine import memory_file

Use: TypeAlias = Literal["weights", "blocks", "states"]
_TRIAL_BYTES = 1 << 16


class Label(msgspec.Struct):
    form: str  # says what lies where
    rows: int
    size: int


class Region(NamedTuple):
    """GPU memory, and a memory file for the host's notes on it. Neither is proof of the other's state."""

    memory: Tensor
    notes_fd: int
    is_inherited: bool


class Keeper:
    def __init__(self, gpu: Gpu, parts: Parts, shelves: Sequence[tuple[int, int]]) -> None:
        self._gpu, self._parts = gpu, parts
        self._shelves = {use: Shelf(*ends) for use, ends in zip(get_args(Use), shelves, strict=False)}
        self._unmapping = contextlib.ExitStack()  # never closed: the mappings end with the process
        if self._shelves and parts.works("kept_memory"):
            with parts.trying("kept_memory"):
                self._try_out()
        if not parts.works("kept_memory"):
            self._give_up()

    def label(self, use: Use) -> Label | None:
        """Describes what an earlier worker has left."""
        if use not in self._shelves:
            return None
        with self._shelves[use].peek() as (label, fds):
            return msgspec.msgpack.decode(label, type=Label) if fds else None

    @property
    def held_bytes(self) -> int:
        return sum(label.size for label in map(self.label, self._shelves) if label)

    def region(self, use: Use, form: str, size: int, rows: int = 0) -> Region | None:
        """Returns an earlier worker's region if it has this form, or else a new one. None if none can be kept."""
        if use not in self._shelves:
            return None
        label = self.label(use)
        is_inherited = bool(label and (label.form, label.rows) == (form, rows))
        with self._parts.trying("kept_memory"):
            if not is_inherited:
                self._shelves[use].clear()
                self._create(self._shelves[use], form, size, rows)
            with self._shelves[use].peek() as (text, fds), contextlib.ExitStack() as unmapping:
                memory = self._mapped(text, fds[0], unmapping)[:size]
                memory.view(torch.int64).sum().item()  # any fault in reading it happens now
                self._unmapping.push(unmapping.pop_all())
                return Region(memory, os.dup(fds[1]), is_inherited)
        self._give_up()
        return None

    def _create(self, shelf: Shelf, form: str, size: int, rows: int) -> None:
        torch.cuda.empty_cache()
        with driver.allocated(size) as allocation, open(memory_file("gpu-notes"), "rb") as notes:
            shelf.put(msgspec.msgpack.encode(Label(form, rows, allocation.size)), [allocation.fd, notes.fileno()])

    def _mapped(self, label: bytes, fd: int, unmapping: contextlib.ExitStack) -> Tensor:
        allocation = driver.Allocation(fd, msgspec.msgpack.decode(label, type=Label).size)
        return driver.mapped(allocation, self._gpu.place, unmapping)

    def _try_out(self) -> None:
        """What one mapping writes must still be there for the next, when only a shelf has held the memory between."""
        expected = torch.arange(_TRIAL_BYTES, device=self._gpu.place).remainder(251).byte()
        with contextlib.closing(Shelf.create()) as shelf:
            self._create(shelf, "", _TRIAL_BYTES, 0)
            for writes in (True, False):
                with shelf.peek() as (label, fds), contextlib.ExitStack() as unmapping:
                    memory = self._mapped(label, fds[0], unmapping)[:_TRIAL_BYTES]
                    if writes:
                        memory.copy_(expected)
                    self._parts.judge("kept_memory", float((memory != expected).float().mean()), 0)

    def _give_up(self) -> None:
        while self._shelves:
            self._shelves.popitem()[1].clear()

"""Writes each row's line to the output exactly once and in order, wherever the job is interrupted.

A line is committed to the state first, then appended and synced, and only then dropped from the state, which keeps
its digest. So the state knows every complete line of the output, and a row that finishes early waits on disk.
"""

import contextlib
import itertools
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from outlast.common import machine
from outlast.common.errors import InvalidInputError, OutputError
from outlast.common.files import sync_folder
from outlast.common.logs import logger
from outlast.jobs.answer import Answer
from outlast.jobs.options import BatchOptions
from outlast.jobs.resume.identity import differences, unrecorded
from outlast.jobs.resume.state import State
from outlast.jobs.resume.upgrade import Upgrade


@contextlib.contextmanager
def open_output(path: Path, input_path: Path, options: BatchOptions) -> Iterator["Output"]:
    if os.path.exists(path) and not path.is_file():
        raise InvalidInputError(f"The output {path} must be a file, which a job needs to resume.", "output")
    if os.path.exists(path) and path.samefile(input_path):
        raise InvalidInputError(f"The output {path} is the input.", "output")
    path = Path(os.path.realpath(path))
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        state = State(path.with_name(f"{path.name}.state"), overwrite=options.overwrite)
    try:
        yield Output(path, state, options)
    finally:
        with contextlib.suppress(OSError, sqlite3.Error):  # all is committed, or an error is already propagating
            state.close()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise OutputError(
            f"{path} or its resume state cannot be written: {getattr(error, 'strerror', None) or error}. "
            "Once that is fixed, the same command resumes from here."
        ) from error


class Output:
    def __init__(self, path: Path, state: State, options: BatchOptions) -> None:
        self._path, self._state, self._options = path, state, options
        self._rows = self._bytes = 0  # counting complete lines only
        self._resumes = False
        self._copy = path.with_name(f"{path.name}.state-copy")  # a temporary file, for atomic renames

    def check(self, identity: dict[str, Any], upgrade: Upgrade) -> tuple[int, int]:
        """Refuses an output that belongs to another job. Returns the numbers of finished rows and of failed rows."""
        if self._options.overwrite or not self._path.exists():
            return 0, 0
        with _writing(self._path):
            if not (self._path.stat().st_size or self._state.totals()[0]):
                return 0, 0
            if (old := self._state.identity) is None:
                self._refuse(f"exists, and has no {self._path.name}.state to show that it is this job's")
            if self._state.is_format_1:
                old = unrecorded(identity) | old
            if changes := differences(old, identity, retrying=self._options.retry_errors):
                self._refuse(f"is from another job: {'; '.join(changes)}")
            self._find_whole_lines()
            self._resumes = True
            if self._state.is_format_1:
                self._upgrade(identity, upgrade)
            return self._state.totals()[:2]

    def begin(self, identity: dict[str, Any]) -> None:
        with _writing(self._path):
            with self._path.open("ab") as file:
                if file.tell() != self._bytes:
                    file.truncate(self._bytes)
                    machine.sync(file.fileno())
            self._state.begin(identity, afresh=not self._resumes)

    def needs(self, row: int) -> bool:
        if not self._resumes:
            return True
        retrying = self._options.retry_errors
        return (retrying or row >= self._rows) and not self._state.is_finished(row, errors_count=not retrying)

    def hold(self, answers: list[tuple[int, Answer]]) -> None:
        with _writing(self._path):
            self._state.hold(answers)

    def append_ready(self) -> None:
        first_row = self._rows
        with _writing(self._path), self._path.open("ab") as file:
            if file.tell() != self._bytes:
                raise OutputError(f"Another program changed {self._path} while the job was writing it.")
            for row, line in self._state.held_from(first_row):
                if row != self._rows:
                    break
                self._rows, self._bytes = row + 1, self._bytes + file.write(line)
            if self._rows > first_row:
                file.flush()
                machine.sync(file.fileno())
                self._state.mark_written([range(first_row, self._rows)])

    def finish(self) -> tuple[int, str | None]:
        """Writes the remaining lines. Returns the number of failed rows, and the first error."""
        self.append_ready()
        with _writing(self._path):
            if any(self._state.held_from(0)):
                self._replace_retried()
            return self._state.totals()[1:]

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with self._path.open("rb") as file:
            yield from zip(range(self._rows), file, strict=False)

    def _upgrade(self, identity: dict[str, Any], upgrade: Upgrade) -> None:
        """Drops the answers of rows that are now read differently. An interrupted upgrade reruns safely."""
        state = self._state
        if upgrade.reasoning_differs(itertools.chain(upgrade.kept(self._lines()), upgrade.kept(state.held_from(0)))):
            self._refuse("is from another job: --reasoning-parser has changed")
        first_stale = next(upgrade.stale(self._lines()), None)
        stale_held = list(upgrade.stale(state.held_from(0)))
        if first_stale is not None or stale_held:
            logger.warning("Some finished rows are now read differently, and will be answered again.")
            self._keep_copy()
            state.drop_held(stale_held)
        if first_stale is not None:
            state.hold_again((row, line) for row, line in upgrade.kept(self._lines()) if row > first_stale)
            self._rows, self._bytes = first_stale, sum(len(line) for row, line in self._lines() if row < first_stale)
            os.truncate(self._path, self._bytes)
            state.forget_written_from(first_stale)
        self.begin(identity)

    def _keep_copy(self) -> None:
        names = (self._path.with_stem(self._path.stem + ".format-1" * times) for times in itertools.count(1))
        copy = next(name for name in names if not name.exists())
        self._state.copy_to(copy.with_name(f"{copy.name}.state"))
        shutil.copy(self._path, self._copy)
        self._copy.replace(copy)
        logger.warning("The output so far is kept as %s.", copy)

    def _replace_retried(self) -> None:
        """Replaces the lines of retried rows in a copy, and then renames the copy over the output."""
        copy = self._copy
        try:
            with self._path.open("rb") as old, copy.open("wb") as new:
                copied = 0
                for row, line in self._state.held_from(0):
                    new.writelines(itertools.islice(old, row - copied))
                    new.write(line)
                    old.readline()
                    copied = row + 1
                new.writelines(old)
                new.flush()
                machine.sync(new.fileno())
            shutil.copymode(self._path, copy)
            copy.replace(self._path)
        finally:
            copy.unlink(missing_ok=True)
        sync_folder(self._path.parent)
        self._state.mark_written([range(self._rows)])

    def _find_whole_lines(self) -> None:
        unmarked = []  # rows that the last run wrote but did not get to mark as written
        with self._path.open("rb") as file:
            for line in file:
                is_written, is_held = self._state.digests_match(self._rows, line)
                if is_held:
                    unmarked.append(range(self._rows, self._rows + 1))
                if is_written or is_held:
                    self._rows, self._bytes = self._rows + 1, self._bytes + len(line)
                elif not self._is_torn(line):
                    self._refuse(f"has something at line {self._rows + 1} that this job did not write")
        self._state.mark_written(unmarked)
        self._state.forget_written_from(self._rows)

    def _is_torn(self, line: bytes) -> bool:
        """Whether the line is a partial write, which may be zeros after a machine crash."""
        if line.endswith(b"\n") or not line.startswith((b"{", b"\0")):
            return False
        try:
            json.loads(line)
        except (ValueError, RecursionError):
            return True
        return any(self._state.digests_match(self._rows, line + b"\n"))

    def _refuse(self, why: str) -> NoReturn:
        raise InvalidInputError(f"{self._path} {why}. Name another output, or discard it with --overwrite.", "output")

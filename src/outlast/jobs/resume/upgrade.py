"""Migrates a job whose resume state has format 1.

That format's reader left out some columns of a prompt, and merged or split some rows wrongly. So a finished row is
kept only if it would still be read as it was then.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from outlast.common.errors import InvalidInputError
from outlast.frontend.settings import Settings
from outlast.jobs.columns.fields import SAMPLING_COLUMNS
from outlast.jobs.readers.row import Row, find_column, plain_name
from outlast.jobs.task import Answerer, Task

_PROMPTS = ("messages", "prompt")
_READ = SAMPLING_COLUMNS | {*_PROMPTS, "tools", "images"}  # the columns that format 1 knew

Lines: TypeAlias = Iterable[tuple[int, bytes]]  # with their rows' indices, in order


@dataclass(frozen=True)
class Upgrade:
    task: Task
    settings: Settings
    answer: Answerer

    def kept(self, lines: Lines) -> Iterator[tuple[int, bytes]]:
        return ((index, line) for index, line, is_kept in self._compare(lines) if is_kept)

    def stale(self, lines: Lines) -> Iterator[int]:
        return (index for index, _, is_kept in self._compare(lines) if not is_kept)

    def reasoning_differs(self, kept: Lines) -> bool:
        """Whether the reasoning parser has changed. Format 1 did not record it, so one row is rerun to compare."""
        first = next(((index, line) for index, line in kept if not self._failed(line)), None)
        if not first:
            return False
        [(_, again)] = filter(None, self.answer(self.task, self.settings, lambda index: index == first[0]))
        return not again.error and self._has_reasoning(again.line) != self._has_reasoning(first[1])

    def _has_reasoning(self, line: bytes) -> bool:
        if not self.task.dataset.holds_requests:
            return self.task.dataset.free_name("reasoning") in json.loads(line)
        return bool(json.loads(line)["response"]["body"]["choices"][0].get("message", {}).get("reasoning_content"))

    def _failed(self, line: bytes) -> bool:
        return bool(json.loads(line).get(self.task.dataset.free_name("error")))

    def _compare(self, lines: Lines) -> Iterator[tuple[int, bytes, bool]]:
        dataset = self.task.dataset
        rows = enumerate(dataset.rows())
        for index, line in lines:
            row = next((row for at, row in rows if at == index), None)
            yield index, line, row is not None and (dataset.holds_requests or self._still_answers(row, line))

    def _still_answers(self, row: Row, line: bytes) -> bool:
        if not line.startswith(row.line_with({"": 0}).removesuffix(b'": 0}\n')):  # the row's own columns
            return False
        if row.problem:
            return f'"{row.place}: '.encode() in line
        try:
            return self._reads_as_before(row)
        except InvalidInputError:
            return self._failed(line)

    def _reads_as_before(self, row: Row) -> bool:
        layout, options = self.task.dataset.layout, self.task.options
        question, images = layout.question(row), layout.images(row, has_vision=bool(self.settings.vision_family))
        name, *more = question.columns
        if more or name not in map(plain_name, [options.prompt_column] if options.prompt_column else _PROMPTS):
            return False
        if options.ignored() & (_READ | ({"image"} if self.settings.vision_family else set())):
            return False
        if images and find_column(row.columns, "images") and not layout.get(row, "images"):
            return False  # an empty `images` hid `image`
        if layout.tools(row) != (_from_json(layout.get(row, "tools")) or None):
            return False
        if options.row_sampling and str(layout.get(row, "stop")).startswith("['"):
            return False  # a list from pandas was one stop string
        stored = _from_json(row.get(name)) if name == "messages" else row.get(name)
        if not isinstance(stored, list):
            return question.is_text
        return all(now.items() <= then.items() for now, then in zip(question.messages, stored, strict=False))


def _from_json(value: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(value)
    return value

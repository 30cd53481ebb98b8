"""A job's work, and the default way to run it: on an engine in this process."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from outlast.api.args import EngineArgs
from outlast.common.errors import InvalidInputError
from outlast.engine.core import Engine
from outlast.frontend.sampling_params import SamplingParams
from outlast.frontend.settings import Settings
from outlast.jobs.answer import Answer, RowHandler, row_seed
from outlast.jobs.dataset import Dataset
from outlast.jobs.options import BatchOptions
from outlast.jobs.pooling_handler import PoolingHandler
from outlast.jobs.prompt_handler import PromptHandler
from outlast.jobs.readers.row import Row
from outlast.jobs.window import Window

TICK_S = 0.2  # between saves: trades the work that SIGKILL can lose against the cost of fsync

Needs: TypeAlias = Callable[[int], bool]
Answers: TypeAlias = Generator[tuple[int, Answer] | None, None, None]
"""Yields None once the model has loaded, then each row's index and answer in any order, and None on idle ticks."""


@dataclass(frozen=True)
class Task:
    dataset: Dataset
    args: EngineArgs
    options: BatchOptions

    def rows(self, needs: Needs) -> Iterator[tuple[int, Row, int]]:
        """Yields the index, the row and the seed of each row that still needs an answer."""
        return ((at, row, row_seed(self.args.seed, at)) for at, row in enumerate(self.dataset.rows()) if needs(at))

    def handler(self, engine: Engine, args: EngineArgs) -> RowHandler:
        if constraint := SamplingParams(structured_outputs=self.options.structured_outputs).structured_outputs:
            engine.processor.enforcer().of_answer(constraint, "structured_outputs")  # or every row would fail
        if not self.dataset.holds_requests:
            for name in self.options.given_route_options():
                raise InvalidInputError(f"{name} applies to OpenAI's batch format only.", name)
            return (PoolingHandler if self.dataset.is_corpus else PromptHandler)(engine, self.dataset, self.options)
        from outlast.jobs.request_handler import RequestHandler  # pydantic is slow to import

        return RequestHandler(engine, self.options, args.served_model_name)


Answerer: TypeAlias = Callable[[Task, Settings, Needs], Answers]


def answer_locally(task: Task, resolved: Settings, needs: Needs) -> Answers:
    with (
        Engine(resolved) as engine,
        contextlib.closing(Window(task.handler(engine, task.args), 3 * engine.executor.max_sequences)) as window,
    ):
        yield None
        rows = task.rows(needs)
        while True:
            while not window.is_full and (numbered := next(rows, None)):
                window.add(*numbered)
            if not window:
                return
            yield window.take(TICK_S)

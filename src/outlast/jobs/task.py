"""What is to be answered, and the usual way to answer it: with an engine in this process."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from outlast.api.args import EngineArgs
from outlast.common.errors import InvalidInputError
from outlast.engine.core import Engine
from outlast.frontend.grammar.grammars import lark_of
from outlast.frontend.sampling_params import SamplingParams
from outlast.frontend.settings import Settings
from outlast.jobs.answer import Answer, Form, row_seed
from outlast.jobs.dataset import Dataset
from outlast.jobs.options import BatchOptions
from outlast.jobs.prompt_form import PromptForm
from outlast.jobs.readers.row import Row
from outlast.jobs.window import Window

TICK_S = 0.2  # between saves: what SIGKILL can cost, against the syncs that each save takes

Needs: TypeAlias = Callable[[int], bool]
Answers: TypeAlias = Generator[tuple[int, Answer] | None, None, None]
"""None once the model has loaded. Then each row's index and answer in any order, and None for each silent tick."""


@dataclass(frozen=True)
class Task:
    dataset: Dataset
    args: EngineArgs
    options: BatchOptions

    def rows(self, needs: Needs) -> Iterator[tuple[int, Row, int]]:
        """Each with its index and its seed."""
        return ((at, row, row_seed(self.args.seed, at)) for at, row in enumerate(self.dataset.rows()) if needs(at))

    def form(self, engine: Engine, args: EngineArgs) -> Form:
        if constraint := SamplingParams(structured_outputs=self.options.structured_outputs).structured_outputs:
            engine.processor.grammars.check(lark_of(constraint), "structured_outputs")  # or every row would fail
        if not self.dataset.holds_requests:
            for name in self.options.for_routes():
                raise InvalidInputError(f"{name} applies to OpenAI's batch format only.", name)
            return PromptForm(engine, self.dataset, self.options)
        from outlast.jobs.request_form import RequestForm  # pydantic is slow to import

        return RequestForm(engine, self.options, args.served_model_name)


Answerer: TypeAlias = Callable[[Task, Settings, Needs], Answers]


def answer_here(task: Task, resolved: Settings, needs: Needs) -> Answers:
    with contextlib.ExitStack() as stack:
        engine = Engine(resolved)
        stack.callback(engine.shutdown)
        window = stack.enter_context(
            contextlib.closing(Window(task.form(engine, task.args), 3 * engine.executor.max_sequences))
        )
        yield None
        rows = task.rows(needs)
        while True:
            while not window.is_full and (numbered := next(rows, None)):
                window.add(*numbered)
            if not window:
                return
            yield window.take(TICK_S)

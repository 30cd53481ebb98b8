"""`run_batch`: takes a job from its input to its summary."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outlast.batch.answer import Answer, Form, row_seed
from outlast.batch.dataset import Dataset
from outlast.batch.identity import identify
from outlast.batch.options import BatchOptions
from outlast.batch.output import Output, open_output
from outlast.batch.progress import BatchSummary, Progress
from outlast.batch.prompt_form import PromptForm
from outlast.batch.row import Row
from outlast.batch.window import Window
from outlast.common.errors import OutputError
from outlast.common.logs import configure_logging, logger
from outlast.common.sampling_params import SamplingParams
from outlast.engine import settings
from outlast.engine.args import DEFAULT_MODEL, EngineArgs
from outlast.engine.core import Engine
from outlast.engine.options import account_for_unused
from outlast.inputs.chat import read_chat_template
from outlast.inputs.grammars import lark_of

_SAVE_INTERVAL_S = 0.2  # what SIGKILL can cost, against the syncs that each save takes


def run_batch(
    input_file: str | os.PathLike[str], output_file: str | os.PathLike[str], model: str = DEFAULT_MODEL, **options: Any
) -> BatchSummary:
    """Answers each row of a dataset, as `outlast batch` does, and takes its flags as keywords.

    The same call again goes on where this one stopped. A row that fails raises nothing: see `failed_rows`.
    """
    own = {field.name: options.pop(field.name) for field in dataclasses.fields(BatchOptions) if field.name in options}
    engine_args = EngineArgs(model, **{"disable_log_stats": True, **options})
    return run_job(Path(input_file), Path(output_file), engine_args, BatchOptions(**own))


def run_job(input_path: Path, output_path: Path, args: EngineArgs, options: BatchOptions) -> BatchSummary:
    configure_logging()
    account_for_unused(options)
    sampling: dict[str, Any] = {"max_tokens": None} | options.sampling()
    SamplingParams(**sampling)  # a bad flag fails the start, and not every row
    options = dataclasses.replace(options, chat_template=read_chat_template(options.chat_template))
    dataset = Dataset(input_path.absolute(), options)
    with open_output(output_path, input_path, options) as output, contextlib.ExitStack() as stack:
        resolved = settings.resolve(args)
        identity = identify(dataset, options, args, resolved)
        finished, failed = output.check(identity)
        if options.retry_errors:
            finished, failed = finished - failed, 0
        summary = BatchSummary(rows=dataset.size, failed_rows=failed, first_error=None)
        if finished == dataset.size:
            output.begin(identity)
        else:
            engine = Engine(args, resolved)
            stack.callback(engine.shutdown)
            form = _form(engine, dataset, args, options)
            output.begin(identity)  # only now, so that a model which cannot load overwrites nothing
            if finished:
                logger.info("Going on: %s of %s rows are finished.", f"{finished:,}", f"{dataset.size:,}")
            window = stack.enter_context(contextlib.closing(Window(form, 3 * resolved.worker.max_sequences)))
            progress = stack.enter_context(contextlib.closing(Progress(summary, finished, shown=options.progress)))
            rows = ((at, row, row_seed(args.seed, at)) for at, row in enumerate(dataset.rows()) if output.needs(at))
            _answer_all(rows, window, dataset, output, progress)
        summary.failed_rows, summary.first_error = output.finish()
    return summary


def _form(engine: Engine, dataset: Dataset, args: EngineArgs, options: BatchOptions) -> Form:
    if constraint := SamplingParams(structured_outputs=options.structured_outputs).structured_outputs:
        engine.rule_book.grammars.check(lark_of(constraint), "structured_outputs")  # or every row would fail
    if not dataset.holds_requests:
        return PromptForm(engine, dataset, options)
    from outlast.batch.request_form import RequestForm  # the server's imports take most of a second

    return RequestForm(engine, options, args.served_model_name)


def _answer_all(
    rows: Iterator[tuple[int, Row, int]], window: Window, dataset: Dataset, output: Output, progress: Progress
) -> None:
    unsaved: list[tuple[int, Answer]] = []
    save_at = time.monotonic()
    try:
        while True:
            while not window.is_full and (numbered := next(rows, None)):
                window.add(*numbered)
            if not window:
                break
            if finished := window.take(_SAVE_INTERVAL_S):
                unsaved.append(finished)
                progress.count(finished[1])
            if time.monotonic() >= save_at:
                dataset.check_unchanged()
                output.hold(unsaved)
                unsaved.clear()
                output.append_ready()
                progress.show()
                save_at = time.monotonic() + _SAVE_INTERVAL_S
    except KeyboardInterrupt:
        with contextlib.suppress(OutputError):
            dataset.check_unchanged()
            output.hold(unsaved)
        raise
    dataset.check_unchanged()
    output.hold(unsaved)

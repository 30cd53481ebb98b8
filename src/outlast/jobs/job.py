"""`run_batch`: runs a job, and saves its answers as they finish."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from outlast.api.args import DEFAULT_MODEL, EngineArgs
from outlast.api.options import account_for_unused
from outlast.api.resolving import settings
from outlast.api.resolving.placement import BackendName
from outlast.common.errors import InvalidInputError, OutputError
from outlast.common.logs import configure_logging, logger
from outlast.frontend.chat.template import read_chat_template
from outlast.frontend.sampling_params import SamplingParams
from outlast.jobs.answer import Answer
from outlast.jobs.dataset import Dataset, Scans
from outlast.jobs.options import BatchOptions
from outlast.jobs.progress import BatchSummary, Progress
from outlast.jobs.resume.identity import identify
from outlast.jobs.resume.output import Output, open_output
from outlast.jobs.resume.upgrade import Upgrade
from outlast.jobs.task import TICK_S, Answerer, Answers, Task, answer_locally


def run_batch(
    input_file: str | os.PathLike[str], output_file: str | os.PathLike[str], model: str = DEFAULT_MODEL, **options: Any
) -> BatchSummary:
    """Answers each row of a dataset, as `outlast batch` does, and takes its flags as keywords.

    Repeating the call resumes an interrupted job. A row that fails raises nothing: see `failed_rows`.
    """
    own = {field.name: options.pop(field.name) for field in dataclasses.fields(BatchOptions) if field.name in options}
    engine_args = EngineArgs(model, **{"disable_log_stats": True, **options})
    return run_job(Path(input_file), Path(output_file), engine_args, BatchOptions(**own))


def run_job(
    input_path: Path,
    output_path: Path,
    args: EngineArgs,
    options: BatchOptions,
    *,
    backend: BackendName | None = None,
    answer: Answerer = answer_locally,
) -> BatchSummary:
    """Runs or resumes a job. A cluster passes `backend` and `answer` to have the rows answered on its replicas."""
    configure_logging()
    account_for_unused(options)
    sampling: dict[str, Any] = {"max_tokens": None} | options.sampling()
    SamplingParams(**sampling)  # a bad flag fails the start, and not every row
    options = dataclasses.replace(options, chat_template=read_chat_template(options.chat_template))
    scans: Scans = {}
    dataset = _open_dataset(input_path.absolute(), args, options, scans)
    with open_output(output_path, input_path, options) as output, contextlib.ExitStack() as stack:
        resolved = settings.resolve(args, backend)
        options.check_for_model(pools=bool(resolved.pooling))
        if resolved.pooling and not (dataset.is_corpus or dataset.holds_requests):
            dataset = Dataset(dataset.path, options, is_corpus=True, scans=scans)
        identity = identify(dataset, options, args, resolved)
        task = Task(dataset, args, options)
        finished, failed = output.check(identity, Upgrade(task, resolved, answer))
        if options.retry_errors:
            finished, failed = finished - failed, 0
        summary = BatchSummary(rows=dataset.size, failed_rows=failed, first_error=None)
        if finished == dataset.size:
            output.begin(identity)
        else:
            answers = answer(task, resolved, output.needs)
            next(stack.enter_context(contextlib.closing(answers)))
            output.begin(identity)  # only now, so that a model which cannot load overwrites nothing
            if finished:
                logger.info("Resuming: %s of %s rows are finished.", f"{finished:,}", f"{dataset.size:,}")
            progress = stack.enter_context(contextlib.closing(Progress(summary, finished, shown=options.progress)))
            _save_all(answers, dataset, output, progress)
        summary.failed_rows, summary.first_error = output.finish()
    return summary


def _open_dataset(path: Path, args: EngineArgs, options: BatchOptions, scans: Scans) -> Dataset:
    """A file that has no prompts may be a corpus. The model's config then tells, before its weights are downloaded."""
    try:
        return Dataset(path, options, scans=scans)
    except InvalidInputError:
        if not path.is_file() or "generate" in settings.tasks_of(args):
            raise
    return Dataset(path, options, is_corpus=True, scans=scans)


def _save_all(answers: Answers, dataset: Dataset, output: Output, progress: Progress) -> None:
    unsaved: list[tuple[int, Answer]] = []
    save_at = time.monotonic()
    try:
        for finished in answers:
            if finished:
                unsaved.append(finished)
                progress.count(finished[1])
            if time.monotonic() >= save_at:
                dataset.check_unchanged()
                output.hold(unsaved)
                unsaved.clear()
                output.append_ready()
                progress.show()
                save_at = time.monotonic() + TICK_S
    except KeyboardInterrupt:
        with contextlib.suppress(OutputError):
            dataset.check_unchanged()
            output.hold(unsaved)
        raise
    dataset.check_unchanged()
    output.hold(unsaved)

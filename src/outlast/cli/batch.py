"""`outlast batch`: runs a job, and says how it ended."""

import functools
import io
import signal
import sys
from pathlib import Path

from outlast.api.args import EngineArgs
from outlast.cli.controls import without_controls
from outlast.cluster.batching import run_job_on_replicas
from outlast.cluster.options import ClusterOptions
from outlast.jobs.job import run_job
from outlast.jobs.options import BatchOptions

SOME_ROWS_FAILED = 3  # 1 is a job that was refused or could not continue, and 2 is a usage error


def batch(
    input_path: Path, output_path: Path, engine_args: EngineArgs, options: BatchOptions, cluster: ClusterOptions
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a row's error may quote what the locale cannot show
    run = functools.partial(run_job_on_replicas, cluster) if cluster.replicas else run_job
    try:
        summary = run(input_path, output_path, engine_args, options)
    except KeyboardInterrupt:
        again = "The same command without --overwrite" if options.overwrite else "The same command"
        print(f"Stopped. {again} resumes from here.", file=sys.stderr)
        raise
    answered = summary.rows - summary.failed_rows
    print(f"{output_path}: {summary.rows:,} rows, {answered:,} answered, {summary.failed_rows:,} failed.")
    if summary.computed_rows:
        print(
            f"This run: {summary.computed_rows:,} rows in {summary.seconds:,.1f} s, with {summary.prompt_tokens:,} "
            f"prompt tokens ({summary.cached_tokens:,} from the cache) and {summary.completion_tokens:,} generated."
        )
    if summary.first_error:
        print(f"The first error: {without_controls(summary.first_error)}\n--retry-errors runs the failed rows again.")
        sys.exit(SOME_ROWS_FAILED)

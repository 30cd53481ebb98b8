"""Counts a job's rows and tokens, and shows them."""

import sys
import time
from dataclasses import dataclass

from tqdm import tqdm

from outlast.common.logs import logger
from outlast.jobs.answer import Answer

_LOG_INTERVAL_S = 10.0


@dataclass(kw_only=True)
class BatchSummary:
    """A job's totals. `rows`, `failed_rows` and `first_error` cover the whole output, and the rest only this run."""

    rows: int
    failed_rows: int
    first_error: str | None
    computed_rows: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens found in the prefix cache
    completion_tokens: int = 0
    seconds: float = 0.0  # from when the model was ready


class Progress:
    def __init__(self, summary: BatchSummary, finished_rows: int, *, shown: bool) -> None:
        self._summary, self._finished_before = summary, finished_rows
        self._start = self._logged_at = time.monotonic()
        self._logs = shown and not sys.stderr.isatty()
        self._bar = tqdm(
            total=summary.rows,
            initial=finished_rows,
            disable=self._logs or not shown,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
        )

    def count(self, answer: Answer) -> None:
        summary = self._summary
        summary.computed_rows += 1
        summary.failed_rows += answer.error is not None
        summary.prompt_tokens += answer.prompt_tokens
        summary.cached_tokens += answer.cached_tokens
        summary.completion_tokens += answer.completion_tokens

    def show(self) -> None:
        summary, now = self._summary, time.monotonic()
        summary.seconds = max(now - self._start, 1e-9)
        self._bar.n = finished = self._finished_before + summary.computed_rows
        left = "?"
        if summary.computed_rows:
            left = tqdm.format_interval((summary.rows - finished) * summary.seconds / summary.computed_rows)
        rate = summary.completion_tokens / summary.seconds
        text = f"{finished:,}/{summary.rows:,} rows, {rate:,.1f} tokens/s, {summary.failed_rows:,} errors, {left} left"
        self._bar.set_description_str(text)
        if self._logs and now - self._logged_at >= _LOG_INTERVAL_S:
            logger.info("%s.", text)
            self._logged_at = now

    def close(self) -> None:
        self.show()
        self._bar.close()

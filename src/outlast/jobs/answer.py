"""A row's result, and the interface of the handlers that produce it."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

from outlast.common.errors import EngineDeadError, OutlastError
from outlast.jobs.readers.row import Row

MAX_ROWS_WITH_URLS = 64  # open at once, since each holds its downloaded images until it is answered


@dataclass(slots=True)
class Answer:
    line: bytes
    error: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class RowHandler(Protocol):
    async def answer(self, row: Row, seed: int) -> Answer:
        """Generates the row's output line. `seed` is used unless the row has its own."""

    def failure(self, row: Row, seed: int, message: str) -> Answer: ...


def row_seed(job_seed: int | None, index: int) -> int:
    """Derives a row's seed, so that equal rows sample differently and each row samples the same in every run."""
    return int.from_bytes(hashlib.sha256(f"{job_seed} {index}".encode()).digest()[:8]) >> 1


async def answer_or_failure(handler: RowHandler, row: Row, seed: int) -> Answer:
    """Answers a row, or returns its error as the answer. Raises only if the engine is dead."""
    problem = row.problem
    try:
        if not problem:
            return await handler.answer(row, seed)
    except EngineDeadError:
        raise
    except Exception as error:
        problem = str(error) if isinstance(error, OutlastError) else f"The row could not be processed: {error!r}"
    return handler.failure(row, seed, f"{row.place}: {problem}")

"""What a job gets for a row, whatever the row's form."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

from outlast.common.errors import EngineDeadError, OutlastError
from outlast.jobs.readers.row import Row


@dataclass(slots=True)
class Answer:
    line: bytes
    error: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class Form(Protocol):
    async def answer(self, row: Row, seed: int) -> Answer:
        """`seed` is for a row that brings none."""

    def failure(self, row: Row, seed: int, message: str) -> Answer: ...


def row_seed(job_seed: int | None, index: int) -> int:
    """Equal rows get different draws, and each row gets the same in every run."""
    return int.from_bytes(hashlib.sha256(f"{job_seed} {index}".encode()).digest()[:8]) >> 1


async def answer_or_failure(form: Form, row: Row, seed: int) -> Answer:
    """Raises only what is no fault of the row's."""
    problem = row.problem
    try:
        if not problem:
            return await form.answer(row, seed)
    except EngineDeadError:
        raise
    except Exception as error:
        problem = str(error) if isinstance(error, OutlastError) else f"The row could not be processed: {error!r}"
    return form.failure(row, seed, f"{row.place}: {problem}")

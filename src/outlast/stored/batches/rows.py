"""The lines of a batch's files: checks those of its input, and writes those of its output. A row is a line's index."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.jobs.answer import row_seed
from outlast.jobs.readers.row import json_line
from outlast.protocols.schemas import read_json

MAX_REQUESTS = 50_000  # as OpenAI has it
_MAX_LINES = 4 * MAX_REQUESTS  # with the blank ones
_MAX_PROBLEMS = 100
_BLOCK_BYTES = 256 << 10


def as_utf8(content: bytes) -> bytes:
    """Drops a byte order mark, and converts the UTF-16 that PowerShell writes."""
    with contextlib.suppress(UnicodeError):  # `check` names the line
        if (encoding := json.detect_encoding(content)) != "utf-8":
            return content.decode(encoding).encode()
    return content


def check(content: bytes, endpoint: str, max_line_bytes: int) -> tuple[int, list[dict[str, Any]]]:
    """Returns the number of requests, and what is wrong with the file. A wrong body fails only its own row, later."""
    if content.count(b"\n") > _MAX_LINES or sum(1 for _ in numbered(content, 0)) > MAX_REQUESTS:
        limit = f"{MAX_REQUESTS:,} requests, or {_MAX_LINES:,} lines"
        return 0, [problem("too_many_tasks", f"The file has more than the limit of {limit}.")]
    custom_ids, problems = set[str](), list[dict[str, Any]]()
    for row, line in numbered(content, 0):
        try:
            if len(line) > max_line_bytes:
                raise InvalidInputError(f"The line is larger than the limit of {max_line_bytes:,} bytes.")
            fields = checks.mapping("line", read_json(line))
            if (custom_id := checks.text("custom_id", fields.get("custom_id"), 1024)) in custom_ids:
                checks.refuse("custom_id", "different in each line", custom_id)
            custom_ids.add(custom_id)
            checks.one_of("method", str(fields.get("method", "POST")).upper(), ("POST",))
            checks.one_of("url", fields.get("url"), (endpoint,))
            if not isinstance(fields.get("body"), dict):
                checks.refuse("body", "an object", fields.get("body"))
        except InvalidInputError as error:
            problems.append(problem("invalid_request", str(error)) | {"line": row + 1, "param": error.parameter})
            if len(problems) == _MAX_PROBLEMS:
                break
    return len(custom_ids), problems if custom_ids or problems else [problem("empty_file", "The file has no requests.")]


def problem(code: str, message: str) -> dict[str, Any]:
    return {"code": code, "message": message, "line": None, "param": None}


def numbered(lines: bytes, first_row: int) -> Iterator[tuple[int, bytes]]:
    return ((row, line) for row, line in enumerate(io.BytesIO(lines), first_row) if line.strip())


def blocks(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Cuts a file into blocks of whole lines, each with its first row."""
    start, row = 0, 0
    while start < len(content):
        end = content.find(b"\n", start + _BLOCK_BYTES) + 1 or len(content)
        yield row, content[start:end]
        start, row = end, row + content.count(b"\n", start, end)


def seed_of(batch: str, row: int) -> int:
    return row_seed(int(batch.removeprefix("batch_"), 16), row)


def reply_line(seed: int, custom_id: str, status: int, body: object) -> bytes:
    return _line(seed, custom_id, {"status_code": status, "request_id": f"{seed:016x}", "body": body}, None)


def unanswered_line(seed: int, custom_id: str, status: str) -> bytes:
    error = {"code": f"batch_{status}", "message": f"The batch ended as {status} before this request was answered."}
    return _line(seed, custom_id, None, error)


def _line(seed: int, custom_id: str, response: object, error: object) -> bytes:
    fields = {"id": f"batch_req_{seed:016x}", "custom_id": custom_id, "response": response, "error": error}
    return json_line(json.dumps(fields, ensure_ascii=False))

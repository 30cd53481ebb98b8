"""The operations on batches. Each is one transaction.

A row's line goes straight into the output file or the error file, as the part with the row's number. So a row is either
there once or has yet to run, and ending a batch copies nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

from outlast.common import checks
from outlast.jobs.routes import token_counts
from outlast.protocols.schemas import read_json
from outlast.stored.batches import files, rows
from outlast.stored.errors import DamagedError
from outlast.stored.pages import page_of
from outlast.stored.tables import Tables, new_id

Batch: TypeAlias = dict[str, Any]

WINDOW_S = 24 * 3600
_TIMES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


def input_of(tables: Tables, file: str, owner: str) -> bytes:
    if (purpose := files.described(tables, file, owner, "input_file_id")["purpose"]) != "batch":
        checks.refuse("input_file_id", "a file with the purpose batch", purpose)
    return b"".join(data for _, data in tables.parts(file, "content"))


def add_refused(tables: Tables, entry: str, owner: str, given: Batch, problems: list[dict[str, Any]]) -> Batch:
    batch = _new(tables, entry, given, "failed", 0) | {"errors": {"object": "list", "data": problems}}
    tables.add("batch", entry, owner, is_open=False)
    tables.save(entry, "batch", batch)
    tables.keep_within_limit(owner)
    return batch


def add(tables: Tables, entry: str, owner: str, given: Batch, content: bytes, total: int, keep_s: int | None) -> Batch:
    """The batch has its own copy of the input, so that it goes on if the file is deleted or expires."""
    batch, longest_s = _new(tables, entry, given, "in_progress", total), WINDOW_S + tables.limits.retention_s
    outputs: dict[str, Any] = {name: {"id": f"file-{new_id()}", "bytes": 0} for name in ("output", "error")}
    tables.add("batch", entry, owner, is_open=True, keep_s=longest_s)
    for file in outputs.values():
        tables.add("file", file["id"], owner, is_open=True, keep_s=longest_s)
    tables.save(entry, "batch", batch)
    tables.save(entry, "outputs", {"files": outputs, "keep_s": keep_s})
    for first_row, block in rows.blocks(content):
        tables.put(entry, "input", block, first_row)
    tables.keep_within_limit(owner)
    return batch


def _new(tables: Tables, entry: str, given: Batch, status: str, total: int) -> Batch:
    now = int(tables.now)
    return {
        "id": entry,
        "object": "batch",
        **given,
        **dict.fromkeys(("errors", "output_file_id", "error_file_id", *(f"{name}_at" for name in _TIMES))),
        "status": status,
        "created_at": now,
        f"{status}_at": now,
        "expires_at": now + WINDOW_S,
        "request_counts": {"total": total, "completed": 0, "failed": 0},
        "usage": _usage(0, 0, 0, 0),
    }


def _usage(read: int, cached: int, written: int, reasoning: int) -> dict[str, Any]:
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": read + written,
    }


def described(tables: Tables, entry: str, owner: str) -> Batch:
    tables.is_open("batch", entry, owner)
    return dict(tables.load(entry, "batch"))


def listed(tables: Tables, owner: str, after: str | None, limit: int) -> dict[str, Any]:
    entries = tables.listed("batch", owner, after, descending=True)
    return page_of(tables.load_intact((entry for entry, _ in entries), "batch"), limit)


def answered(tables: Tables, entry: str, owner: str) -> set[int]:
    tables.check_open("batch", entry, owner)
    outputs = tables.load(entry, "outputs")["files"].values()
    return {row for file in outputs for row in tables.numbers(file["id"], "content")}


def next_block(tables: Tables, entry: str, first_row: int) -> tuple[int, bytes] | None:
    return next(tables.parts(entry, "input", first_row), None)


def add_line(tables: Tables, entry: str, owner: str, row: int, line: bytes, usage: dict[str, Any] | None) -> None:
    """A row without usage has failed."""
    tables.check_open("batch", entry, owner)
    batch, outputs = tables.load(entry, "batch"), tables.load(entry, "outputs")
    _append(tables, outputs["files"]["output" if usage else "error"], row, line)
    batch["request_counts"]["completed" if usage else "failed"] += 1
    if usage:
        batch["usage"] = _usage(*map(sum, zip(token_counts(batch["usage"]), token_counts(usage), strict=True)))
    tables.save(entry, "batch", batch)
    tables.save(entry, "outputs", outputs)
    tables.keep_within_limit(owner)


def end(tables: Tables, entry: str, owner: str, status: str, cause: Exception | None = None) -> Batch:
    """Ends a batch, and lists its unanswered rows as errors. One that has ended stays as it is."""
    batch = described(tables, entry, owner)
    if not tables.is_open("batch", entry, owner):
        return batch
    outputs, done = tables.load(entry, "outputs"), answered(tables, entry, owner)
    for first_row, block in _intact_blocks(tables, entry) if len(done) < batch["request_counts"]["total"] else ():
        if left := {row: read_json(line) for row, line in rows.numbered(block, first_row) if row not in done}:
            lines = (rows.unanswered_line(rows.seed_of(entry, row), left[row]["custom_id"], status) for row in left)
            _append(tables, outputs["files"]["error"], min(left), b"".join(lines))
            batch["request_counts"]["failed"] += len(left)
    for name, file in outputs["files"].items():
        if file["bytes"]:
            batch[f"{name}_file_id"] = file["id"]
            files.publish(tables, file["id"], f"{entry}_{name}.jsonl", "batch_output", file["bytes"], outputs["keep_s"])
        else:
            tables.delete(file["id"])
    passed = {"completed": ["finalizing"], "cancelled": ["cancelling"]}.get(status, [])
    batch |= {"status": status} | {f"{name}_at": int(tables.now) for name in (*passed, status)}
    if cause:
        batch["errors"] = {"object": "list", "data": [rows.problem("server_error", str(cause))]}
    tables.drop(entry, "input", "outputs")
    tables.save(entry, "batch", batch)
    tables.close(entry)
    return batch


def _intact_blocks(tables: Tables, entry: str) -> Iterator[tuple[int, bytes]]:
    """A batch whose input is damaged must still end, or its answers would be out of reach."""
    for first_row in tables.numbers(entry, "input"):
        with contextlib.suppress(DamagedError):
            yield next(tables.parts(entry, "input", first_row))


def _append(tables: Tables, file: dict[str, Any], row: int, lines: bytes) -> None:
    tables.put(file["id"], "content", lines, row)
    file["bytes"] += len(lines)

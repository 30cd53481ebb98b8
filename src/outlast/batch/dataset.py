"""The input file: its format, its rows, and what one pass over them shows."""

import itertools
import reprlib
from collections.abc import Iterator
from pathlib import Path

from outlast.batch.json_rows import read_json
from outlast.batch.options import BatchOptions
from outlast.batch.parquet_rows import read_parquet
from outlast.batch.row import MAX_ROW_CHARACTERS, TOO_LONG, Row, plain_name
from outlast.batch.table_rows import read_table
from outlast.batch.text_file import TextFile
from outlast.common import checks

_FORMATS = {"jsonl": "json", "ndjson": "json", "json": "json", "csv": "table", "tsv": "table", "tab": "table"}
_FORMATS |= {"parquet": "parquet", "pq": "parquet", "txt": "txt"}
ADDED_COLUMNS = ("response", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "error")
_MAX_COLUMNS_NOTED = 10_000


class Dataset:
    """Reads the file once through, so that one which cannot be read is refused before a model is loaded."""

    def __init__(self, path: Path, options: BatchOptions) -> None:
        self.path, self._file = path, TextFile(path, options.encoding)
        if not path.is_file():
            self._file.refuse("is not a file, which a job needs to resume" if path.exists() else "does not exist")
        if options.input_format:
            checks.one_of("input_format", options.input_format, tuple(_FORMATS))
        self.format = _FORMATS.get(options.input_format or path.suffix[1:].lower()) or self._file.refuse(
            "has an unknown suffix: give --input-format json, jsonl, csv, tsv, parquet or txt"
        )
        self.prompt_columns = [options.prompt_column] if options.prompt_column else ["messages", "prompt"]
        self._stamp = self._read_stamp()
        self.size, self.holds_requests = 0, False
        self.columns: set[str] = set()
        try:
            for row in self.rows():
                self._note(row)
        except OSError as error:
            self._file.refuse(f"cannot be read: {error.strerror}")
        known = set(map(plain_name, self.columns))
        if self.columns and not self.holds_requests and known.isdisjoint(map(plain_name, self.prompt_columns)):
            self._file.refuse(
                f"has no column {' or '.join(map(repr, self.prompt_columns))}. It has "
                f"{reprlib.repr(sorted(self.columns))}: pick one with --prompt-column"
            )

    def rows(self) -> Iterator[Row]:
        """A resume state counts these, so what makes a row is part of its format."""
        if self.format == "json":
            return read_json(self._file)
        if self.format == "table":
            return read_table(self._file, self.prompt_columns)
        return read_parquet(self.path) if self.format == "parquet" else self._one_prompt_a_line()

    def free_name(self, name: str) -> str:
        """For a column that the job adds. It is the same in every row."""
        return next(free for times in itertools.count() if (free := "outlast_" * times + name) not in self.columns)

    def check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            self._file.refuse("changed while the job was reading it. Put it back to go on, or use --overwrite")

    def _read_stamp(self) -> tuple[int, int] | None:
        return (self.path.stat().st_size, self.path.stat().st_mtime_ns) if self.path.exists() else None

    def _note(self, row: Row) -> None:
        self.size += 1
        self.holds_requests |= {"custom_id", "url", "body"} <= row.columns.keys()
        has_room = len(self.columns) < _MAX_COLUMNS_NOTED
        self.columns.update(name for name in row.columns if has_room or name.endswith(ADDED_COLUMNS))

    def _one_prompt_a_line(self) -> Iterator[Row]:
        for number, line in self._file.lines():
            if len(line) > MAX_ROW_CHARACTERS:
                yield Row(f"Line {number}", {}, 0, TOO_LONG)
            elif line.strip():
                yield Row(f"Line {number}", {self.prompt_columns[-1]: line.rstrip("\r\n")}, len(line))

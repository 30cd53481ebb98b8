"""The input file: its format, its rows and its columns."""

import functools
import itertools
import reprlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeAlias

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.jobs.columns.layout import Layout, prompt_columns
from outlast.jobs.options import BatchOptions
from outlast.jobs.readers.excel_rows import read_excel
from outlast.jobs.readers.json_rows import read_json
from outlast.jobs.readers.parquet_rows import read_parquet
from outlast.jobs.readers.row import MAX_ROW_CHARACTERS, TOO_LONG, Row, either, plain_name
from outlast.jobs.readers.table_rows import Table, is_table
from outlast.jobs.readers.text_file import TextFile

_FORMATS = {"jsonl": "json", "ndjson": "json", "json": "json", "csv": "table", "tsv": "table", "tab": "table"}
_FORMATS |= {"parquet": "parquet", "pq": "parquet", "xlsx": "excel", "xlsm": "excel", "txt": "txt"}
ADDED_COLUMNS = ("response", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "error")
POOLED_COLUMNS = ("embedding", "score", "label", "probs", "prompt_tokens", "error")
_MAX_COLUMNS_NOTED = 10_000


class _Scan(NamedTuple):
    size: int
    holds_requests: bool
    later_columns: set[str]  # those that the first row lacks


Scans: TypeAlias = dict[str, _Scan]
"""What a job has learned of its file, so that opening it again as a corpus need not scan it again."""


class Dataset:
    """A job's input. It is scanned once up front, so that an unreadable file is refused before a model is loaded."""

    def __init__(
        self, path: Path, options: BatchOptions, *, is_corpus: bool = False, scans: Scans | None = None
    ) -> None:
        """A corpus has texts for a pooling model, where another dataset has prompts."""
        self.path, self.options, self.is_corpus = path, options, is_corpus
        self.wanted = wanted = prompt_columns(options, is_corpus=is_corpus)
        if not path.is_file():
            self._refuse("is not a file, which a job needs to resume" if path.exists() else "does not exist")
        if options.input_format:
            checks.one_of("input_format", options.input_format, tuple(_FORMATS))
        suffix = options.input_format or Path(path.name.lower().removesuffix(".gz")).suffix[1:]
        self.format = _FORMATS.get(suffix) or self._refuse(
            "has an unknown suffix: give --input-format json, jsonl, csv, tsv, xlsx, parquet or txt"
        )
        self._stamp = self._read_stamp()
        self.encoding = "utf-8"
        self.rows = self._reader(suffix)  # resume state stores row indices, so row boundaries must never change
        self.size, self.holds_requests = 0, False
        self.columns: set[str] = set()
        try:
            self._scan({} if scans is None else scans)
        except OSError as error:
            self._refuse(f"cannot be read: {error.strerror}")
        self.layout = Layout(self.columns, options, is_json=self.format == "json")
        if self.columns and not self.holds_requests and self.layout.columns.isdisjoint(map(plain_name, wanted)):
            self._refuse(
                f"has no column {either(wanted)}. It has {reprlib.repr(sorted(self.columns))}: pick "
                "one with --prompt-column"
            )

    def free_name(self, name: str) -> str:
        """Names a column that the job adds, with a prefix if any input row already has that name."""
        return next(free for times in itertools.count() if (free := "outlast_" * times + name) not in self.columns)

    def check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            self._refuse("changed while the job was reading it. Restore it to resume, or use --overwrite")

    def _refuse(self, why: str) -> NoReturn:
        raise InvalidInputError(f"{self.path} {why}.", "input")

    def _reader(self, suffix: str) -> Callable[[], Iterator[Row]]:
        options, wanted = self.options, self.wanted
        if self.format == "excel":
            return functools.partial(read_excel, self.path, wanted, options.sheet)
        if options.sheet is not None:
            self._refuse("is not a workbook: leave out --sheet")
        if self.format == "parquet":
            return functools.partial(read_parquet, self.path)
        file = TextFile(self.path, options.encoding)
        self.encoding = file.encoding
        if self.format == "json":
            return functools.partial(read_json, file)
        if self.format == "table" or (not options.input_format and is_table(file, wanted)):
            return Table(file, wanted, is_tsv=suffix != "csv", quoted=options.quoted_cells)
        return functools.partial(
            _one_prompt_a_line, file, options.prompt_column or ("text" if self.is_corpus else "prompt")
        )

    def _read_stamp(self) -> tuple[int, int] | None:
        return (self.path.stat().st_size, self.path.stat().st_mtime_ns) if self.path.exists() else None

    def _scan(self, scans: Scans) -> None:
        """The wanted columns can change only where the header is, so readings that begin alike have the same rows."""
        if not (first := next(rows := self.rows(), None)):
            return
        self._note(first)
        key = repr((self._stamp, first.place, list(first.columns.values())))
        if known := scans.get(key):
            self.size, self.holds_requests = known.size, known.holds_requests
            self.columns |= known.later_columns
            return
        for row in rows:
            self._note(row)
        if first.columns:
            scans[key] = _Scan(self.size, self.holds_requests, self.columns - first.columns.keys())

    def _note(self, row: Row) -> None:
        self.size += 1
        self.holds_requests |= {"custom_id", "url", "body"} <= row.columns.keys()
        has_room = len(self.columns) < _MAX_COLUMNS_NOTED
        self.columns.update(name for name in row.columns if has_room or name.endswith(ADDED_COLUMNS + POOLED_COLUMNS))


def _one_prompt_a_line(file: TextFile, column: str) -> Iterator[Row]:
    for number, line in file.lines():
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row(f"Line {number}", {}, 0, TOO_LONG)
        elif line.strip():
            yield Row(f"Line {number}", {column: line.rstrip("\r\n")}, len(line))

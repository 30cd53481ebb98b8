"""Rows from CSV and TSV. Every cell stays text."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence

from outlast.jobs.readers.header import HEADER_LINES, Header, problem_with
from outlast.jobs.readers.quoting import is_quoted
from outlast.jobs.readers.row import MAX_ROW_CHARACTERS, TOO_LONG, Row, either
from outlast.jobs.readers.text_file import TextFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


class Table:
    def __init__(self, file: TextFile, prompt_columns: Sequence[str], *, is_tsv: bool, quoted: bool | None) -> None:
        """`quoted` says whether quotes enclose cells. None means yes for a CSV, and is detected for a TSV."""
        self._file, self._header = file, _find_header(file, prompt_columns)
        self._quoted = quoted is not False
        header = self._header
        if quoted is None and header and (header.delimiter == "\t" or (is_tsv and header.delimiter == _NO_DELIMITER)):
            self._quoted = is_quoted(file, header, self._lines(header.line))

    def __call__(self) -> Iterator[Row]:
        if not (header := self._header):
            return
        reader = csv.reader(
            self._lines(header.line + 1),
            delimiter=header.delimiter,
            skipinitialspace=header.spaced,
            quoting=csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            number = header.line + reader.line_num + 1
            try:
                yield from header.rows(f"Line {number}", next(reader))
            except StopIteration:
                return
            except csv.Error as error:
                if header.line + reader.line_num > number:
                    self._file.refuse(
                        f"has a quote at line {number} that is not closed, so its rows cannot be told apart. If its "
                        "quotes are plain text, use --no-quoted-cells"
                    )
                problem = (
                    f"The row's quotes are wrong ({error}): put a cell that has any in quotes, and double its own."
                )
                yield Row(f"Line {number}", {}, 0, problem)

    def _lines(self, first: int) -> Iterator[str]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        for number, line in self._file.lines():
            if len(line) > MAX_ROW_CHARACTERS:
                self._file.refuse(f"cannot be read at line {number}. {TOO_LONG[:-1]}")
            if number >= first:
                yield line


def is_table(file: TextFile, prompt_columns: Sequence[str]) -> bool:
    """Whether a .txt is a sheet that was saved as text, and not a list of prompts."""
    lines = _first_lines(file)
    if lines and file.encoding == "utf-16" and "\t" in lines[0][1]:  # Excel's "Unicode Text"
        return True
    for at, (number, line) in enumerate(lines):
        if (header := _as_header(number, line, prompt_columns)) and not header.spaced:
            # A title has no delimiter, and rows have.
            has_delimiter = [header.delimiter in text for _, text in lines]
            return not any(has_delimiter[:at]) and (at == 0 or (header.width > 1 and any(has_delimiter[at + 1 :])))
    return False


def _first_lines(file: TextFile) -> list[tuple[int, str]]:
    return [(number, line) for number, line in itertools.islice(file.lines(), HEADER_LINES) if line.strip()]


def _find_header(file: TextFile, prompt_columns: Sequence[str]) -> Header | None:
    """Finds the first line that names a prompt column, and with it the delimiter. Returns None for an empty file."""
    if not (lines := _first_lines(file)):
        return None
    headers = [header for number, line in lines if (header := _as_header(number, line, prompt_columns))]
    if not headers:
        file.refuse(
            f"has no header with the column {either(prompt_columns)}. It begins with "
            f"{lines[0][1].strip()[:100]!r}: pick a column with --prompt-column"
        )
    if problem := problem_with(headers, prompt_columns):
        file.refuse(problem)
    return headers[0]


def _as_header(number: int, line: str, wanted: Sequence[str]) -> Header | None:
    """Tries each delimiter on a line. A single column gets no delimiter, since its writer's cannot be known."""
    found = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        spaced = line.count(delimiter) == line.count(f"{delimiter} ") > 0
        with contextlib.suppress(csv.Error):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
            found.append(Header(number, names, delimiter, spaced))
    return max((each for each in found if each.named(wanted)), key=lambda each: len(each.names), default=None)

"""Rows from CSV and TSV. Every cell stays text."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outlast.batch.row import MAX_ROW_CHARACTERS, TOO_LONG, Row, plain_name
from outlast.batch.text_file import TextFile

_HEADER_LINES = 30  # a title, notes and blank lines may come first
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


class _Header(NamedTuple):
    line: int
    delimiter: str
    spaced: bool  # a space follows each delimiter
    names: list[str]


def read_table(file: TextFile, prompt_columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    if not (header := _find_header(file, prompt_columns)):
        return
    lines = (line for number, line in file.lines() if number > header.line and _fits(file, number, line))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        number = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if header.line + reader.line_num > number:
                file.refuse(f"has a quote at line {number} that is not closed, so its rows cannot be told apart")
            problem = f"The row's quotes are wrong ({error}): put a cell that has any in quotes, and double its own."
            yield Row(f"Line {number}", {}, 0, problem)
            continue
        if any(map(str.strip, cells)) and not (len(cells) > 1 and cells == header.names):
            yield _row(number, header.names, cells)


def _fits(file: TextFile, number: int, line: str) -> bool:
    return len(line) <= MAX_ROW_CHARACTERS or file.refuse(f"cannot be read at line {number}. {TOO_LONG[:-1]}")


def _row(number: int, names: list[str], cells: list[str]) -> Row:
    pairs = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
    columns = {name if name.strip() else f"column {at}": cell for at, (name, cell) in pairs if name.strip() or cell}
    problem = None
    if any(map(str.strip, cells[len(names) :])):
        problem = f"The row has {len(cells)} cells and the header {len(names)}: quote a cell that holds the delimiter."
    return Row(f"Line {number}", columns, sum(map(len, cells)), problem)


def _find_header(file: TextFile, prompt_columns: Sequence[str]) -> _Header | None:
    """The first line that names the prompt's column. That also settles the delimiter. None for an empty file."""
    lines = [(number, line) for number, line in itertools.islice(file.lines(), _HEADER_LINES) if line.strip()]
    wanted = set(map(plain_name, prompt_columns))
    headers = [header for number, line in lines if (header := _as_header(number, line, wanted))]
    if lines and not headers:
        file.refuse(
            f"has no header with the column {' or '.join(map(repr, prompt_columns))}. It begins with "
            f"{lines[0][1].strip()[:100]!r}: pick a column with --prompt-column"
        )
    if not headers:
        return None
    first = headers[0]
    if len(first.names) == 1 and (wider := next((each for each in headers if len(each.names) > 1), None)):
        file.refuse(f"could have its header at line {first.line} or at line {wider.line}: remove the title")
    if repeated := [name for name, times in Counter(first.names).items() if times > 1 and name.strip()]:
        file.refuse(f"has two columns named {repeated[0]!r}: rename one")
    return first


def _as_header(number: int, line: str, wanted: set[str]) -> _Header | None:
    """With one column there is no telling which delimiter its writer would have quoted, so lines are not split."""
    found = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        spaced = line.count(delimiter) == line.count(f"{delimiter} ") > 0
        with contextlib.suppress(csv.Error):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
            if not wanted.isdisjoint(map(plain_name, names)):
                found.append(_Header(number, delimiter, spaced, names))
    return max(found, key=lambda header: len(header.names), default=None)

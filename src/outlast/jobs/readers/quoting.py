"""Tells the two kinds of TSV apart.

Excel and pandas put a cell in quotes as CSV does. In the other kind each line is a row, and a quote is plain text.
"""

import csv
import enum
import re
from collections.abc import Iterator

from outlast.common.logs import logger
from outlast.jobs.readers.header import Header
from outlast.jobs.readers.text_file import TextFile

_MAX_SCANNED_LINES = 100  # per row, or an unclosed quote would pull the rest of the file into memory
_QUOTED_CELL = re.compile(r'(?<![^\t]) *"(?:[^"]|"")*+"(?![^\t\r\n])')


class _Sign(enum.Enum):
    QUOTED = enum.auto()  # what only a writer that quotes would write
    PLAIN = enum.auto()  # a quote that such a writer would have doubled
    ROWS = enum.auto()  # two quotes enclose what are also whole rows
    UNCLEAR = enum.auto()  # two quotes enclose what may be rows


def is_quoted(file: TextFile, header: Header, lines: Iterator[str]) -> bool:
    """Detects whether a TSV's quotes enclose cells. `lines` begin with the header."""
    first_line = {_Sign.QUOTED: header.line} if next(lines).startswith('"') else {}
    for number, sign in _signs(header, lines):
        first_line.setdefault(sign, number)
    quoted, plain = _Sign.QUOTED in first_line, _Sign.PLAIN in first_line
    enclosing = first_line.get(_Sign.UNCLEAR) or first_line.get(_Sign.ROWS)
    if quoted != plain or not enclosing:
        return quoted or not plain
    if quoted or _Sign.UNCLEAR in first_line:
        file.refuse(
            f"has a quote at line {enclosing} that may open a cell of several lines, or be plain text: say which with "
            "--quoted-cells or --no-quoted-cells"
        )
    logger.warning("The quote at line %d is read as text. If it opens a cell, use --quoted-cells.", enclosing)
    return False


def _signs(header: Header, lines: Iterator[str]) -> Iterator[tuple[int, _Sign]]:
    taken: list[tuple[int, str]] = []  # the lines of the row that the reader is at

    def take() -> Iterator[str]:
        for number, line in enumerate(lines, header.line + 1):
            if len(taken) < _MAX_SCANNED_LINES or '"' in line:
                taken.append((number, line))
                yield line

    reader = csv.reader(take(), delimiter="\t", skipinitialspace=header.spaced, strict=True)
    while True:
        taken.clear()
        try:
            sign = _sign_of(next(reader), [line for _, line in taken], len(header.names))
        except StopIteration:
            return
        except csv.Error:
            sign = _Sign.PLAIN
        if sign:
            yield taken[0][0], sign


def _sign_of(cells: list[str], lines: list[str], width: int) -> _Sign | None:
    if '"' not in lines[0]:
        return None
    if '"' in _QUOTED_CELL.sub("", "".join(lines)):
        return _Sign.PLAIN
    # Excel ends a row with CR LF, and a line in a cell with LF.
    if any('"' in cell for cell in cells) or (lines[-1].endswith("\r\n") and not lines[0].endswith("\r\n")):
        return _Sign.QUOTED
    holds_tab = any("\t" in cell for cell in cells)
    if len(lines) == 1 and not holds_tab:
        return None
    if width == 1:
        return _Sign.QUOTED if holds_tab else _Sign.UNCLEAR
    lines = [line for line in lines if line.strip()]
    indented = () if lines[0].startswith("\t") else ("\t",)  # as code is
    whole_rows = sum(line.count("\t") == width - 1 and not line.startswith(indented) for line in lines)
    if whole_rows == len(lines):
        return _Sign.ROWS
    is_miscounted = len(cells) > width or (holds_tab and len(cells) < width)
    return _Sign.UNCLEAR if is_miscounted or 2 * whole_rows > len(lines) else _Sign.QUOTED

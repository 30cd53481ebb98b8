"""Rows from a sheet of an Excel workbook. Every cell becomes text, as in a CSV."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.jobs.readers.header import HEADER_LINES, Header, problem_with
from outlast.jobs.readers.row import Row, either


def read_excel(path: Path, prompt_columns: Sequence[str], sheet_name: str | None) -> Iterator[Row]:
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = list(map(book.get_sheet_by_name, _sheet_names(book, sheet_name)))
    except CalamineError as error:
        raise InvalidInputError(f"{path} cannot be read as a workbook: {error}.", "input") from None
    found = [(sheet, headers) for sheet in sheets if (headers := _headers(sheet, prompt_columns))]
    if len(found) > 1:
        problem = f"has prompts in the sheets {[sheet.name for sheet, _ in found]}: pick one with --sheet"
    elif found:
        problem = problem_with(found[0][1], prompt_columns) or ""
    else:
        problem = f"has no header with the column {either(prompt_columns)}: pick one with --prompt-column"
    if problem:
        raise InvalidInputError(f"{path} {problem}.", "input")
    sheet, (header, *_) = found[0]
    for number, cells in itertools.islice(_cells(sheet), header.line, None):
        yield from header.rows(f"Row {number}", cells)


def _sheet_names(book: CalamineWorkbook, asked: str | None) -> list[str]:
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if asked is not None:
        return [checks.one_of("sheet", asked, tuple(each.name for each in sheets))]
    return [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]


def _headers(sheet: CalamineSheet, prompt_columns: Sequence[str]) -> list[Header]:
    lines = itertools.starmap(Header, itertools.islice(_cells(sheet), HEADER_LINES))
    return [line for line in lines if line.named(prompt_columns)]


def _cells(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's number and cells. A vertically merged cell is repeated in each of its rows."""
    if not sheet.start:
        return
    last_rows = {(top, left - sheet.start[1]): bottom for (top, left), (bottom, _) in sheet.merged_cell_ranges or ()}
    merged: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
    for row, values in enumerate(sheet.iter_rows()):
        cells = list(map(_text, values))
        for column, cell in enumerate(cells if last_rows and any(cells) else ()):
            if (row, column) in last_rows:
                merged[column] = last_rows[row, column], cell
            elif column in merged and row <= merged[column][0]:
                cells[column] = merged[column][1]
        yield row + 1, cells


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)

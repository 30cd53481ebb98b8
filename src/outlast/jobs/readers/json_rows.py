"""Rows from JSON Lines, or from one JSON array."""

import itertools
import json
import re
from collections.abc import Iterator

from outlast.jobs.readers.row import MAX_ROW_CHARACTERS, TOO_LONG, Row
from outlast.jobs.readers.text_file import TextFile

_STRUCTURE = re.compile(r'"(?:[^"\\]++|\\.)*+(?P<closed>")?|[][{},]')


def read_json(file: TextFile) -> Iterator[Row]:
    """Reads JSON Lines or a JSON array, told apart by content, since the file's suffix is unreliable."""
    first, *more = list(itertools.islice(((n, p.strip()) for n, p in file.pieces() if p.strip()), 2)) or [(1, "")]
    if first[1] == "{":
        file.refuse("holds objects that span lines: put them in one array, or each on one line as `jq -c` does")
    is_one_of_many_lines = first[1].endswith("]") and more and more[0][0] > first[0] and more[0][1][0] in "[{"
    texts = _elements(file) if first[1].startswith("[") and not is_one_of_many_lines else file.lines()
    return (_row(number, text.strip()) for number, text in texts if text.strip())


def _row(number: int, text: str) -> Row:
    try:
        columns = json.loads(text) if len(text) <= MAX_ROW_CHARACTERS else None
        problem = TOO_LONG if len(text) > MAX_ROW_CHARACTERS else "The row is not a JSON object."
    except json.JSONDecodeError as error:
        columns, problem = None, f"The row is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    except (ValueError, RecursionError) as error:
        columns, problem = None, f"The row's JSON cannot be read: {error}."
    if not isinstance(columns, dict):
        return Row(f"Line {number}", {}, 0, problem)
    return Row(f"Line {number}", columns, len(text), text=text)


def _elements(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yields the line number and the text of each array element, joined into one line.

    Only brackets and quotes are followed here, so a mistake between them costs that row alone.
    """
    parts: list[str] = []
    first_line = size = depth = 0
    opened = False
    for number, text, mark in _marks(file):
        if not depth:
            if text.strip() or (mark and (opened or mark != "[")):
                file.refuse(f"goes on at line {number}, after its JSON array has ended")
            if mark:
                depth, opened = 1, True
            continue
        ends = depth == 1 and mark in (",", "]")
        if depth == 1 and mark == "}":
            file.refuse(f"has a }} at line {number} that closes nothing")
        depth += (mark in ("[", "{")) - (mark in ("]", "}"))
        text += "" if ends else mark
        if (parts or text.strip()) and size <= MAX_ROW_CHARACTERS + 1:
            first_line, size = first_line if parts else number, size + len(text)
            parts.append(text)
        if ends:
            yield first_line, re.sub(r"[\r\n][\r\n\t ]*", " ", "".join(parts))
            parts, size = [], 0
    if depth:
        file.refuse(f"ends inside its JSON array: it is cut short, or the row at line {first_line} lacks a bracket")


def _marks(file: TextFile) -> Iterator[tuple[int, str, str]]:
    """Yields (line, preceding text, mark) for each bracket or comma outside strings, and for a piece's end with ""."""
    carried = ""  # stands for the beginning of a string that the last piece ended in
    for number, piece in file.pieces():
        text, start, carried = carried + piece, len(carried), ""
        for match in _STRUCTURE.finditer(text):
            if text[match.start()] != '"':
                yield number, text[start : match.start()], match[0]
                start = match.end()
            elif not match["closed"]:
                if text.endswith(("\n", "\r")):
                    file.refuse(f"has a string at line {number} that is not closed, so its rows cannot be told apart")
                carried = '"' + text[match.end() :]  # with the backslash of an escape that was cut
        yield number, text[start:], ""

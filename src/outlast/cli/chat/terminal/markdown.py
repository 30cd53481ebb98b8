"""Renders Markdown as it streams in.

A line is rendered for good once it has ended, and a table once its last row has. Nothing that is printed has to change
later, so an answer may be taller than the terminal, and the time is linear in its length. Line breaks stay as written.
"""

import re
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from outlast.cli.chat.terminal import inline

_MAX_STYLED_CHARACTERS = 8000  # a longer line is shown as it is
_DRAFT_CHARACTERS = 2000
_MIN_COLUMN_WIDTH = 8
_FENCE = re.compile(r"( *(?:(?:[-*+]|\d{1,9}[.)]) +)?)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_OPENING = re.compile(r"(?P<indent> *)(?P<quotes>(?:> |>$)*)(?P<item>(?:[-*+]|\d{1,9}[.)]) +)?(?P<heading>#{1,6} +)?")


class Lines:
    """Plain text in one style, wrapped to the terminal."""

    def __init__(self, console: Console, style: str = "") -> None:
        self._console, self._style = console, style
        self._pieces: list[str] = []  # of the line that has not ended
        self._tail = ""  # its last part, which is all that a draft has room for

    def feed(self, text: str) -> list[Text]:
        """Returns the rows that `text` has finished. The terminal wraps those that are wider than it."""
        *ends, rest = text.split("\n")
        rows = []
        for end in ends:
            line, self._pieces, self._tail = "".join([*self._pieces, end]), [], ""
            rows += self._render(line, is_whole=True)
        self._pieces.append(rest)
        self._tail += rest
        if len(self._tail) > 2 * _DRAFT_CHARACTERS:
            self._tail = self._tail[-_DRAFT_CHARACTERS:]
        return rows

    def draft(self) -> list[Text]:
        """The rows that may still change."""
        return self._render(self._tail, is_whole=False) if self._tail else []

    def finish(self) -> list[Text]:
        return self.feed("\n") if self._tail else []

    def _render(self, line: str, *, is_whole: bool) -> list[Text]:
        text = Text(line, self._style)
        return [text] if len(line) > _MAX_STYLED_CHARACTERS else self._wrap(text, Text(), Text())

    def _wrap(self, text: Text, first: Text, later: Text) -> list[Text]:
        """Wraps at spaces, with `first` before the first row and `later` before the others."""
        if (width := self._console.width - first.cell_len) < _MIN_COLUMN_WIDTH:
            return [first + text]
        rows = text.wrap(self._console, width, overflow="fold")
        for row in rows:
            row.rstrip()
        return [(later if index else first) + row for index, row in enumerate(rows)]


class MarkdownLines(Lines):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._fence, self._code = "", inline.Highlighter("")
        self._table: list[str] = []
        self._is_in_list = False

    def draft(self) -> list[Text]:
        return [*map(Text, self._table[-self._console.height :]), *super().draft()]

    def finish(self) -> list[Text]:
        return super().finish() + self._end_table()

    def _render(self, line: str, *, is_whole: bool) -> list[Text]:
        if len(line) > _MAX_STYLED_CHARACTERS:
            return [*self._end_table(), Text(line)]
        if self._fence:
            return [self._code_line(line, is_whole=is_whole)]
        if not is_whole:
            return [Text(line)] if self._table or _FENCE.match(line) else self._prose(line, is_whole=False)
        if line.lstrip().startswith("|"):
            self._table.append(line)
            return []
        if fence := _FENCE.match(line):
            self._fence, self._code = fence[2], inline.Highlighter(fence[3])
            return [*self._end_table(), Text(line, "dim")]
        return self._end_table() + self._prose(line, is_whole=True)

    def _code_line(self, line: str, *, is_whole: bool) -> Text:
        """Code is neither wrapped nor indented, so that it can be copied."""
        if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
            self._fence = "" if is_whole else self._fence
            return Text(line, "dim")
        return self._code.color(line, is_whole=is_whole)

    def _prose(self, line: str, *, is_whole: bool) -> list[Text]:
        if _RULE.fullmatch(line):
            return [Text("─" * self._console.width, "dim")]
        opening = _OPENING.match(expanded := line.expandtabs(4))
        assert opening
        indent, item = opening["indent"], opening["item"] or ""
        if len(indent) >= 4 and not self._is_in_list:  # code without a fence
            return [Text(line)]
        if is_whole and line.strip() and (item or not indent):
            self._is_in_list = bool(item)
        text = inline.styled(expanded[opening.end() :])
        if heading := opening["heading"]:
            text.stylize("bold underline" if heading.count("#") <= 2 else "bold")
        margin = Text(indent).append("▌ " * opening["quotes"].count(">"), "dim")
        return self._wrap(text, margin + re.sub(r"[-*+]", "•", item), margin + " " * len(item))

    def _end_table(self) -> list[Text]:
        lines, self._table = self._table, []
        if not (cells := _cells(lines)) or len(cells[0]) * _MIN_COLUMN_WIDTH > self._console.width:
            return list(map(Text, lines))
        columns = (Column(heading, overflow="fold") for heading in cells[0])
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in cells[1:]:
            table.add_row(*row)
        rows = self._console.render_lines(table, pad=False)
        return [Text.assemble(*((segment.text, segment.style or "") for segment in row)) for row in rows]


def _cells(lines: Iterable[str]) -> list[list[Text]]:
    """The header and the rows. Empty if the lines are no table or if Markdown would drop a row's surplus cells."""
    source = [line.strip() for line in lines]
    if len({len(re.findall(r"(?<!\\)\|", line.removesuffix("|"))) for line in source}) != 1:
        return []
    tokens = inline.PARSER.parse("\n".join(source))
    if tokens[0].type != "table_open" or tokens[0].map != [0, len(source)]:
        return []
    rows: list[list[Text]] = []
    for token in tokens:
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            rows[-1].append(inline.styled_tokens(token.children or ()))
    return rows

"""Styles one line of Markdown: its emphasis, code and links, or the syntax of a line of code."""

import re
from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.syntax import Syntax
from rich.text import Text

# HTML stays text, so that vector<int> keeps its brackets. Without text_join, an escape stays a token of its own.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("text_join")

# What follows these is not markup. Markdown would make 2*3*4 read as 234, logs/*/a/* as logs//a/ and f[i](x) as a link.
_OPERAND_END = re.compile(r"[\w)\]}/.²³]", re.ASCII)
_ESCAPED = "*_`~|#$"  # before any other character a backslash stays, as in C:\me\.ssh and in TeX's \( and \,

_STYLES = {"em": "italic", "strong": "bold", "s": "strike", "a": "underline"}
_CODE_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colors, on its own background
_MAX_OPEN_CHARACTERS = 4000


def styled(line: str) -> Text:
    return styled_tokens(PARSER.parseInline(line)[0].children or ())


def styled_tokens(tokens: Iterable[Token]) -> Text:
    """A link's address is written out, and is never a hyperlink behind other words."""
    text, opened, last = Text(), list[tuple[Token, int, bool]](), ""
    for token in tokens:
        if token.nesting > 0:
            is_literal = token.markup != "autolink" and (token.markup == "__" or bool(_OPERAND_END.match(last)))
            opened.append((token, len(text), is_literal))
            text.append((token.markup or "[") * is_literal)
        elif token.nesting < 0:
            opener, start, is_literal = opened.pop()
            if is_literal:
                text.append(token.markup or f"]{_target(opener)}")
            else:
                text.stylize(_STYLES[token.tag], start)
                text.append("" if token.markup else f" {_target(opener)}", "dim")  # only [a](link) has no markup
        elif token.info == "escape" and token.content not in _ESCAPED:
            text.append(token.markup)
        elif token.type == "image":
            text.append(token.content).append(f" {_target(token)}", "dim")
        else:
            text.append(token.content, "cyan" if token.type == "code_inline" else None)
        last = token.content[-1:]
    return text


def _target(link: Token) -> str:
    """The address of a link or an image, and its title if it has one."""
    return f"({' '.join(str(value) for value in link.attrs.values() if value)})"


class Highlighter:
    """Colors a block of code a line at a time."""

    def __init__(self, language: str) -> None:
        self._lexer = Syntax("", language).lexer if language else None
        self._open = ""  # the lines of a string or a comment that has not ended

    def color(self, line: str, *, is_whole: bool) -> Text:
        if not self._lexer:
            return Text(line)
        text, start, kinds = Text(line), -len(self._open), tuple[str, ...]()
        code = f"{self._open}{line}\n"
        for _, kinds, piece in self._lexer.get_tokens_unprocessed(code):
            if (end := start + len(piece)) > 0:
                text.stylize(_CODE_THEME.get_style_for_token(kinds), max(start, 0), end)
            start = end
        if is_whole:
            is_open = {"String", "Multiline"}.intersection(kinds) and len(code) < _MAX_OPEN_CHARACTERS
            self._open = code if is_open else ""
        return text

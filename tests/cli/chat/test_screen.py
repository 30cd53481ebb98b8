"""Answers as a terminal emulator shows them."""

import contextlib
import io
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from outlast.cli.chat.model import Delta
from outlast.cli.chat.terminal import inline
from outlast.cli.chat.terminal.screen import Painter
from tests.support.terminal import Screen

ANSWER = '''# Title

Some **bold**, *slanted* and `coded` words, which go on past the edge of the terminal.
A [link](https://example.com/a), vector<int>, [red]markup[/red] :smile:, 2*3*4, a**2 + b**2 and __init__.

1. First
   - Nested, and long enough to be wrapped under its own first word.
10. Tenth

> Quoted

---
```python
def f():
    """A *docstring*
    if it goes on"""
    return a * b * c  # **
```
| Name | Size |
|---|---|
| **a** | 1 |

| a | b |
|---|---|
| `x|y` | kept |
The end'''
SHOWN = '''Title

Some bold, slanted and coded words, which go on past the
edge of the terminal.
A link (https://example.com/a), vector<int>,
[red]markup[/red] :smile:, 2*3*4, a**2 + b**2 and __init__.

1. First
   • Nested, and long enough to be wrapped under its own
     first word.
10. Tenth

▌ Quoted

────────────────────────────────────────────────────────────
```python
def f():
    """A *docstring*
    if it goes on"""
    return a * b * c  # **
```
Name   Size
───────────
a      1

| a | b |
|---|---|
| `x|y` | kept |
The end'''


def painted(deltas):
    """What is written to a terminal of 60 by 12, with a frame after each delta."""
    painter = Painter(Console(width=60, height=12, force_terminal=True, color_system="standard", no_color=False))
    with contextlib.redirect_stdout(io.StringIO()) as written:
        for delta in deltas:
            painter.arrived.put(delta)
            painter.paint()
        painter.finish()
    return written.getvalue()


def shown(deltas):
    screen = Screen()
    screen.feed(painted(deltas).replace("\n", "\r\n"))
    return screen


def cut(text, size):
    return [Delta(text=text[at : at + size]) for at in range(0, len(text), size)]


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_markdown_looks_the_same_wherever_it_is_cut(size):
    screen = shown(cut(ANSWER, size))
    assert screen.text == SHOWN
    assert (screen.cell_of("bold").bold, screen.cell_of("slanted").italics) == (True, True)
    assert screen.cell_of("if it goes").fg == screen.cell_of("docstring").fg != screen.cell_of("return").fg


@pytest.mark.parametrize(
    "line",
    [
        r"C:\Users\me\.ssh and \\server\share",
        r"\( \int x \, dx \) and \{1\} and \[",
        r"$\mathbf{x}_i + \sum_{j} y$",
        "logs/*/a/*/b",
        "[1]*3 + [2]*4 and x²*y*z",
        "handlers[name](event)",
        ">= 5 items",
        ">>> x = 1",
    ],
)
def test_paths_and_formulas_are_not_taken_for_markdown(line):
    assert shown([Delta(text=line)]).text == line


def test_escaped_markup_loses_its_backslash():
    assert shown([Delta(text=r"\*a\* costs \$5 at <http://a>")]).text == "*a* costs $5 at http://a"


def test_reasoning_stands_apart():
    screen = shown([Delta(), Delta("Let *me*"), Delta(" see.", "\n\n"), Delta(text="Yes.")])
    assert screen.text == "Thinking\nLet *me* see.\n\nYes."
    assert (screen.cell_of("Let").italics, screen.cell_of("Yes").italics) == (True, False)


TALL = {
    "paragraph": lambda words: " ".join(words),
    "list": lambda words: "".join(f"- {word}\n" for word in words),
    "code": lambda words: '```python\n"""\n' + "\n".join(words),
    "table": lambda words: "| a |\n|---|\n" + "".join(f"| {word} |\n" for word in words),
}


@pytest.mark.parametrize("form", TALL)
def test_an_answer_taller_than_the_terminal_is_there_once(form):
    words = [f"w{number}" for number in range(200 if form == "paragraph" else 40)]
    assert re.findall(r"w\d+", shown(cut(TALL[form](words), 30)).text) == words


@pytest.mark.slow
@pytest.mark.parametrize("form", TALL)
def test_the_work_is_linear(form, monkeypatch):
    def work(count):
        parsed.clear()
        written = painted(cut(TALL[form](["x" * 99] * count), 500))
        return len(written) + sum(parsed)

    parsed, parse = [], inline.PARSER.inline.parse
    monkeypatch.setattr(
        inline.PARSER.inline, "parse", lambda text, *rest: parsed.append(len(text)) or parse(text, *rest)
    )
    assert work(400) < 5 * work(100)


SYNTAX = [*"*_`[]()<>|#-!\\\n\t ", "```raw\n", "```c\n", "\n|-|\n", "\n| ", "1. ", "~~", "漢", "word", "](http://a)"]
CONTROLS = ["\x1b]8;;", "\x9b", "\r", "\x08", "&#27;", "&#13;", "&#x202e;", "<http://a/%1B%07>", "[link=a]", "'\\x1b'"]


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(st.sampled_from(SYNTAX + CONTROLS), max_size=25))
def test_a_model_writes_no_control_and_no_hyperlink(pieces):
    written = painted([Delta("".join(pieces)), Delta(text="".join(pieces))])
    ours = r"\r\x1b\[2K|\x1b\[(A|\?7[lh]|[\d;]*m)"
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", re.sub(ours, "", written))


def test_markdown_hides_no_word():
    rng, syntax = random.Random(0), [each for each in SYNTAX if not re.search("[a-z]", each)] + [' "', '")', "]("]
    for _ in range(150):
        text = "".join(f"{''.join(rng.choices(syntax, k=rng.randrange(4)))}w{number}" for number in range(8))
        assert set(re.findall(r"w\d", painted([Delta(text=text + "\n")]))) == set(re.findall(r"w\d", text)), text
    assert shown([Delta(text='[a](b "title") ![c](d "more")')]).text == "a (b title) c (d more)"

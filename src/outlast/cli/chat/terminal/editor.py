"""Reads one message from the keyboard, however many lines it has."""

import contextlib
import select
import sys
import termios
import tty
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from outlast.cli.chat import commands
from outlast.cli.chat.terminal import history


class Editor:
    def __init__(self, *, keeps_history: bool) -> None:
        keys = KeyBindings()
        keys.add("enter", filter=~is_searching)(_enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("tab", filter=~is_searching & ~_is_command)(lambda event: event.current_buffer.insert_text("\t"))
        keys.add("c-c", filter=~is_searching)(_clear_line)
        self._prompt: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            placeholder=[("ansibrightblack", "Send a message. /help lists the commands, and Ctrl-D leaves.")],
            multiline=True,
            prompt_continuation="  ",
            key_bindings=keys,
            history=history.PrivateHistory(history.usual_path()) if keeps_history else InMemoryHistory(),
            completer=_Completer(),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=create_output(always_prefer_tty=True),  # stderr, if stdout is a pipe
        )

    def read(self) -> str:
        """Raises EOFError at Ctrl-D."""
        self._prompt.output.write("\n")
        self._prompt.output.flush()
        return self._prompt.prompt()

    @contextlib.contextmanager
    def holding_keys(self) -> Iterator[None]:
        """Keeps what is typed during an answer for the next prompt, and off the screen, which is being redrawn."""
        usual, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
        quiet[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
        quiet[tty.LFLAG] |= termios.NOFLSH  # or Ctrl-C would discard output that is on its way
        termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):  # the terminal has closed
                termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


@Condition
def _is_command() -> bool:
    """Elsewhere Tab is text, as it is in code that was pasted during an answer."""
    typed = get_app().current_buffer.text
    return typed.startswith("/") and "\n" not in typed


def _enter(event: KeyPressEvent) -> None:
    """Sends the message, unless more keys have already arrived: that is a paste which the terminal did not mark."""
    buffer = event.current_buffer
    has_more = any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue)
    if has_more or select.select([sys.stdin], [], [], 0)[0] or commands.is_unfinished(buffer.text):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _clear_line(event: KeyPressEvent) -> None:
    event.current_buffer.text = ""


class _Completer(Completer):
    """Tab completes a command, and the path after /image."""

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if typed.startswith("/image "):
            path = Document(typed.removeprefix("/image "))
            yield from PathCompleter(expanduser=True).get_completions(path, complete_event)
        elif typed:
            yield from (Completion(name, -len(typed)) for name in commands.names() if name.startswith(typed))

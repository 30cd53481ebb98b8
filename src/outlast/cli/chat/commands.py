"""Tells a /command from a message, and runs it."""

import difflib
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from outlast.cli.chat.session import Session
from outlast.common.errors import InvalidInputError

_QUOTES = '"""'
_KEYS = {
    "Alt-Enter": f"A new line. So is Enter between {_QUOTES} and {_QUOTES}",
    "Up, Ctrl-R": "Recall or search what you typed before",
    "Ctrl-C": "Stop the answer, or clear the line",
    "Ctrl-D": "Leave",
}


class _Command(NamedTuple):
    run: Callable[[Session, str], None]
    argument: str
    meaning: str


def handle(session: Session, typed: str, *, catches_typos: bool) -> None:
    """Runs a command or sends a message. Raises EOFError to leave."""
    match = re.fullmatch(r"\s*(/[\w?-]+)(?:\s+(.*))?", typed, re.DOTALL)
    name, argument = (_ALIASES.get(match[1], match[1]), (match[2] or "").strip()) if match else ("", "")
    if (command := _COMMANDS.get(name)) and (command.argument or not argument):
        command.run(session, _unquoted(argument))
    elif catches_typos and command:
        raise InvalidInputError(f"{name} takes nothing after it. To send this as a message, put it in {_QUOTES}.")
    elif catches_typos and name and not os.path.exists(name):
        close = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, _COMMANDS, n=1))
        raise InvalidInputError(f"There is no command {name}.{close} See /help, or put a message in {_QUOTES}.")
    elif message := _unquoted(typed):
        session.say(message)


def is_unfinished(typed: str) -> bool:
    """Whether a message or a command's argument has opened triple quotes and not closed them."""
    is_quoted = re.match(rf"\s*(/\w+\s+)?{_QUOTES}", typed)
    return bool(is_quoted) and typed.count(_QUOTES) % 2 == 1  # a docstring may stand between them


def names() -> list[str]:
    return list(_COMMANDS)


def _unquoted(typed: str) -> str:
    text = typed.strip()
    if text.startswith(_QUOTES) and text.endswith(_QUOTES) and text.count(_QUOTES) > 1:
        typed = text[len(_QUOTES) : -len(_QUOTES)]
    return typed.lstrip("\n").rstrip() if "\n" in typed.strip() else typed.strip()  # pasted code keeps its indent


def _system(session: Session, text: str) -> None:
    if text:
        session.system_prompt = None if text == '""' else text
        session.display.status(f"The system prompt is {'set' if session.system_prompt else 'removed'}.")
    else:
        session.display.note(session.system_prompt or "There is no system prompt. /system TEXT sets one.")


def _image(session: Session, path: str) -> None:
    if not path:
        raise InvalidInputError("/image needs a path. Type one after it, or drag a file here.")
    session.attach(path)


def _model(session: Session, name: str) -> None:
    model = session.model
    if name:
        session.switch(name)
    else:
        session.display.note("\n".join(f"{'*' if each == model.name else ' '} {each}" for each in model.names()))


def _clear(session: Session, _: str) -> None:
    session.clear()
    session.display.status("A new conversation.")


def _help(session: Session, _: str) -> None:
    commands = {f"{name} {command.argument}": command.meaning for name, command in _COMMANDS.items()}
    tables = ("\n".join(f"  {typed:16}{meaning}" for typed, meaning in table.items()) for table in (commands, _KEYS))
    session.display.note("\n\n".join(tables))


def _exit(session: Session, _: str) -> None:
    raise EOFError


_COMMANDS = {
    "/system": _Command(_system, "[TEXT]", 'Show or set the system prompt. "" removes it'),
    "/image": _Command(_image, "PATH", "Add an image to your next message"),
    "/retry": _Command(lambda session, _: session.retry(), "", "Ask the last question again"),
    "/model": _Command(_model, "[NAME]", "List the server's models, or switch to one"),
    "/clear": _Command(_clear, "", "Start a new conversation"),
    "/help": _Command(_help, "", "Show this"),
    "/exit": _Command(_exit, "", "Leave"),
}
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}

"""The chat's loop. Each kind of model, input and display is imported only if it is used, for a quick start."""

import contextlib
import io
import os
import signal
import sys

from outlast.api.args import EngineArgs
from outlast.cli.chat import commands
from outlast.cli.chat.display import Display, PlainDisplay
from outlast.cli.chat.model import Model
from outlast.cli.chat.options import ChatOptions
from outlast.cli.chat.session import Session
from outlast.common import environment
from outlast.common.errors import InvalidInputError, OutlastError
from outlast.common.garbage import collector_paused


def chat(args: EngineArgs, options: ChatOptions) -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a character that the locale lacks must not end the chat
    with contextlib.ExitStack() as stack:
        with collector_paused():
            model = stack.enter_context(_open_model(args, options))
            session = Session(model, _display(), options.system_prompt, args.seed)
        try:
            if sys.stdin.isatty():
                _chat_with_a_person(session, options)
            else:
                _chat_with_a_pipe(session)
        except BrokenPipeError:  # as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more at exit
            sys.exit(128 + signal.SIGPIPE)


def _open_model(args: EngineArgs, options: ChatOptions) -> contextlib.AbstractContextManager[Model]:
    if options.url:
        from outlast.cli.chat.remote import connect

        return connect(options.url, args, options)
    from outlast.cli.chat.local import load

    return load(args, options, meanwhile=_import_terminal)


def _import_terminal() -> None:
    if sys.stdin.isatty():
        from outlast.cli.chat.terminal import editor, screen  # noqa: F401


def _display() -> Display:
    if not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        return PlainDisplay()
    from outlast.cli.chat.terminal.screen import Screen

    return Screen()


def _chat_with_a_pipe(session: Session) -> None:
    """Takes each line as a turn. Any failure but a refused line ends the chat, since nobody is there to retry."""
    with contextlib.suppress(EOFError):
        for line in sys.stdin:
            try:
                commands.handle(session, line, catches_typos=False)  # a prompt may start with /no_think
            except InvalidInputError as error:
                session.display.note(str(error))


def _chat_with_a_person(session: Session, options: ChatOptions) -> None:
    from outlast.cli.chat.terminal.editor import Editor

    model, display = session.model, session.display
    editor = Editor(keeps_history=options.history and not environment.flag("OUTLAST_NO_HISTORY"))
    display.note(f"Chatting with {model.name}.")
    if model.takes_images:
        display.note("To show an image, type its path or drag it here.")
    with editor.holding_keys(), contextlib.suppress(EOFError):
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    commands.handle(session, editor.read(), catches_typos=True)
                except InvalidInputError as error:
                    display.note(str(error))
                except OutlastError as error:
                    display.note(f"{error}\nThe conversation is kept, and /retry asks the last question again.")

"""Runs a subprocess that reads one message and writes one answer."""

import subprocess
import sys

import msgspec

from outlast.common import environment
from outlast.common.errors import EngineDeadError


def ask(module: str, question: object, doing: str) -> bytes:
    """Returns the module's answer, in msgpack. `doing` names its work in the error for a crash."""
    command, message = [sys.executable, "-P", "-m", module], msgspec.msgpack.encode(question)
    # In a group of its own, since Ctrl-C would make it print a traceback.
    done = subprocess.run(
        command, input=message, stdout=subprocess.PIPE, env=environment.for_children(), process_group=0
    )
    if done.returncode:
        raise EngineDeadError(f"{doing} ended with status {done.returncode}.")
    return done.stdout

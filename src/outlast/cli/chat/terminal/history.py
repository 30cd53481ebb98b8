"""What was typed in earlier chats, in a file that only its owner can read."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from prompt_toolkit.history import History

from outlast.common.logs import warn_once

FORMAT_VERSION = 1
MAX_ENTRIES = 1000


def usual_path() -> Path:
    return platformdirs.user_state_path("outlast") / "chat_history.jsonl"


class PrivateHistory(History):
    """Each line is {"version": 1, "text": ...}, and is appended in one write, so chats can share the file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def load_history_strings(self) -> Iterator[str]:
        lines = []
        with contextlib.suppress(OSError):  # storing reports it
            lines = self._path.read_bytes().splitlines(keepends=True)
            if len(lines) > 2 * MAX_ENTRIES:
                self._replace(lines[-MAX_ENTRIES:])
        for line in reversed(lines[-MAX_ENTRIES:]):
            with contextlib.suppress(ValueError, LookupError, TypeError):  # a damaged line
                entry = json.loads(line)
                if entry["version"] == FORMAT_VERSION and isinstance(entry["text"], str):
                    yield entry["text"]

    def store_string(self, string: str) -> None:
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(self._path, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(json.dumps({"version": FORMAT_VERSION, "text": string}).encode() + b"\n")
        except OSError as error:
            warn_once(f"What you type is not kept in {self._path}: {error.strerror}. --no-history silences this.")

    def _replace(self, lines: list[bytes]) -> None:
        with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as shorter:
            shorter.writelines(lines)
        os.replace(shorter.name, self._path)

"""Reads a text file, which may be gzipped, a bounded piece at a time."""

import codecs
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.jobs.readers.row import MAX_ROW_CHARACTERS

_PIECE_CHARACTERS = 1 << 20


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        with self._open("rb") as file:
            self.encoding = encoding or json.detect_encoding(file.read(4))
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, TypeError, ValueError):
            checks.refuse("encoding", "the name of a text encoding, such as cp1252 or utf-16", encoding)
        self.encoding = codecs.lookup(self.encoding).name.removesuffix("-sig")

    def refuse(self, why: str) -> NoReturn:
        raise InvalidInputError(f"{self.path} {why}.", "input")

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Yields numbered lines with their endings, a long line in several pieces. U+2028 does not end a line."""
        number, begins = 1, True
        with self._open("rt", encoding=self.encoding, newline="") as file:
            try:
                while piece := file.readline(_PIECE_CHARACTERS):
                    if number == 1 and "\0" in piece:
                        self.refuse(f"has NUL characters as {self.encoding} text: name its encoding with --encoding")
                    # Files that were joined have a byte order mark at each seam.
                    yield number, piece.removeprefix("\ufeff") if begins else piece
                    begins = piece.endswith(("\n", "\r"))
                    number += begins
            except UnicodeError as error:
                number += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
                self.refuse(
                    f"is not {self.encoding} text at line {number} ({getattr(error, 'reason', error)}): name its "
                    "encoding with --encoding, such as cp1252 or utf-16"
                )

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields numbered whole lines. A line over the size limit is truncated, but stays over the limit."""
        parts: list[str] = []
        size = number = 0
        for number, piece in self.pieces():
            if size <= MAX_ROW_CHARACTERS:
                parts.append(piece)
                size += len(piece)
            if piece.endswith(("\n", "\r")):
                yield number, "".join(parts)
                parts, size = [], 0
        if size:
            yield number, "".join(parts)

    @contextlib.contextmanager
    def _open(self, mode: str, **options: Any) -> Iterator[IO[Any]]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with opener(self.path, mode, **options) as file:
                yield file
        except (OSError, EOFError, zlib.error) as error:
            self.refuse(f"cannot be read: {getattr(error, 'strerror', None) or error}")

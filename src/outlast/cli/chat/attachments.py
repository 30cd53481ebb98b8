"""Finds the image files that a typed message names."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from outlast.frontend.images.decoding import is_image, open_image, read_file

# A terminal pastes a dragged file in quotes, or with a backslash before each space.
_WORD = re.compile(r"""(?<![^\s(])(?:'(?:[^']|'\\'')+'|"[^"]+"|`[^`]+`|(?!\()(?:\\.|\S)+?)(?=[),.:;?!]{0,8}(?:\s|$))""")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")


class Found(NamedTuple):
    text: str  # without the images' paths
    images: list[Path]
    missing: list[str]  # named like images, and left in the text


def find_images(message: str) -> Found:
    images: list[Path] = []
    missing: list[str] = []

    def take(word: str) -> str:
        path = path_of(word)
        looks_like_one = path.suffix.lower() in _IMAGE_SUFFIXES
        if os.path.isfile(path) and (looks_like_one or is_image(path)):
            images.append(path)
            return ""
        if looks_like_one:
            missing.append(word)
        return word

    text = take(message) if os.path.isfile(message) else _WORD.sub(lambda word: take(word[0]), message)
    return Found(text.strip() if images else text, images, missing)


def path_of(word: str) -> Path:
    is_quoted = len(word) > 2 and word[0] == word[-1] in "'\"`"
    name = word[1:-1].replace("'\\''", "'") if is_quoted else re.sub(r"\\(.)", r"\1", word)
    return Path(unquote(name.removeprefix("file://")) if name.startswith("file://") else os.path.expanduser(name))


def read_image(path: Path) -> bytes:
    """Reads an image's file, and refuses at once what the model would refuse later."""
    open_image(data := read_file(path))
    return data

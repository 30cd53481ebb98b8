"""Reads a row's images and sampling parameters from its columns."""

import contextlib
import os
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.sampling_params import FLOAT_FIELDS
from outlast.frontend.structured import CONSTRAINT_FIELDS, constraint_in
from outlast.jobs.columns.cells import nested
from outlast.jobs.readers.row import Row, plain_name

IMAGE_TAG = "<image>"
_NUMBERS = (*FLOAT_FIELDS, "length_penalty")
_INTEGERS = (
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "top_k",
    "seed",
    "n",
    "best_of",
    "truncate_prompt_tokens",
)
_SWITCHES = ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "use_beam_search")
_LISTS = ("stop", "stop_token_ids", "allowed_token_ids", "bad_words", "logit_bias")
_JSON_CONSTRAINTS = ("response_format", "structured_outputs", "guided_choice")
_REQUESTS_ONLY = ("logprobs", "prompt_logprobs")
SAMPLING_COLUMNS = frozenset((*_NUMBERS, *_INTEGERS, *_SWITCHES, *_LISTS, *_REQUESTS_ONLY, *CONSTRAINT_FIELDS))
_URL = re.compile(r"\s*(data:|(https?|file)://)", re.IGNORECASE)


def sampling_of(row: Row, ignored: Container[str] = ()) -> dict[str, Any]:
    given = {name: row.get(name) for name in map(plain_name, row.columns) if name in SAMPLING_COLUMNS}
    fields = {name: _typed(name, value) for name, value in given.items() if value is not None and name not in ignored}
    for name in _REQUESTS_ONLY:
        if fields.pop(name, False) is not False:
            raise InvalidInputError(f"{name} is not supported as a column: use OpenAI's batch format.", name)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    constraint = constraint_in(fields)
    fields = {name: value for name, value in fields.items() if name not in CONSTRAINT_FIELDS}
    return fields | ({"structured_outputs": constraint[1]} if constraint else {})


def _typed(name: str, value: Any) -> Any:
    """Converts a cell to its parameter's type. A cell that does not convert is left for `SamplingParams` to refuse."""
    if not isinstance(value, str):
        return dict(value) if name == "logit_bias" and isinstance(value, list) else value  # Parquet's form of a map
    text = value.strip()
    with contextlib.suppress(ValueError):
        if name in _NUMBERS:
            return float(text.replace(",", "."))  # a decimal comma, since these numbers are small
        if name in _INTEGERS:
            return int(text.removesuffix(".0"))  # 1.000 could be one or a thousand
        if name in _LISTS or name in _JSON_CONSTRAINTS:
            return nested(name, value)
    if name in _SWITCHES or name in _REQUESTS_ONLY:
        return checks.one_of(name, text.lower(), ("true", "false", "1", "0")) in ("true", "1")
    return value


def images_of(name: str, value: Any) -> list[Any]:
    if isinstance(value, str) and not value.lower().endswith((".jpg", ".jpeg", ".png")):  # such as [1].png
        value = nested(name, value)
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def locate(image: Any, folder: Path) -> bytes | Path | str:
    """Resolves an image cell to bytes, a URL, or a path. Relative paths start at `folder`."""
    if isinstance(image, Mapping):  # as Hugging Face datasets store one
        if isinstance(data := image.get("bytes"), str):
            return f"data:;base64,{data}"
        image = data or image.get("path") or image.get("url") or image
    if not (image and isinstance(image, str | bytes)):
        checks.refuse("images", "paths, URLs or bytes", image)
    if isinstance(image, bytes) or _URL.match(image):
        return image
    return folder / os.path.expanduser(image.strip())


def bind_images(messages: list[Any], images: list[Any]) -> list[Any]:
    """Fills image tags and empty image parts with the last images, and puts the rest before the first user message."""
    contents = [_split_at_tags(message.get("content")) for message in messages]
    places = [part for parts in contents for part in parts if part == {"type": "image"}]
    spare = count_spare(len(images), len(places))
    for place, image in zip(places, images[spare:], strict=True):
        place["image"] = image
    first = next((at for at, message in enumerate(messages) if message.get("role") == "user"), 0)
    contents[first][:0] = [{"type": "image", "image": image} for image in images[:spare]]
    return [message | {"content": parts} for message, parts in zip(messages, contents, strict=True)]


def count_spare(images: int, tags: int) -> int:
    if tags > images:
        raise InvalidInputError(f"The row has {tags} {IMAGE_TAG} tags and {images} images.", "images")
    return images - tags


def _split_at_tags(content: Any) -> list[Any]:
    parts: list[Any] = []
    for part in content if isinstance(content, list) else [content or ""]:
        text = part.get("text") if isinstance(part, Mapping) else part
        if isinstance(part, Mapping) and part.get("type") == "image" and not (part.get("image") or part.get("url")):
            parts.append({"type": "image"})
        elif isinstance(text, str):
            pieces = filter(None, re.split(f"({IMAGE_TAG})", text))
            parts += [{"type": "image"} if piece == IMAGE_TAG else piece for piece in pieces]
        else:
            parts.append(part)
    return parts

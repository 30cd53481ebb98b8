"""Reads an upload in memory. Starlette's own reader would put a large one in a temporary file."""

import io
import sys
from typing import NamedTuple

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from outlast.common.errors import InvalidInputError

_MAX_PARTS = 16
_EXPECTED = "The body must be multipart/form-data, with a `file` and a `purpose`"


class Upload(NamedTuple):
    name: str
    content: bytes
    fields: dict[str, str]


def read_upload(content_type: str, body: bytes) -> Upload:
    kind, options = parse_options_header(content_type)
    boundary, fields, files = options.get(b"boundary"), list[Field](), list[File]()
    if kind != b"multipart/form-data" or not boundary or body.count(b"--" + boundary) > _MAX_PARTS:
        raise InvalidInputError(f"{_EXPECTED}.")
    try:
        parser = FormParser(
            kind.decode(), fields.append, files.append, boundary=boundary, config={"MAX_MEMORY_FILE_SIZE": sys.maxsize}
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise InvalidInputError(f"{_EXPECTED}: {error}.") from None
    if [file.field_name for file in files] != [b"file"]:
        raise InvalidInputError(f"{_EXPECTED}.", "file")
    content = files[0].file_object
    assert isinstance(content, io.BytesIO)
    named = {_text(field.field_name): _text(field.value) for field in fields}
    return Upload(_text(files[0].file_name), content.getvalue(), named)


def _text(given: bytes | None) -> str:
    return (given or b"").decode(errors="replace")

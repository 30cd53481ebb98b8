"""Fetches only the beginning of GGUF files on the Hub, for when their headers are all that is needed."""

import atexit
import shutil
import tempfile
from pathlib import Path

from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.frontend.hub.repository import Repository
from outlast.models.loading.gguf.header import read_header

_FIRST_BYTES = 32 << 20  # twice the header of the largest vocabulary
_FIRST_TRY_BYTES = 512 << 10  # enough for a header without a vocabulary


def preview(repository: Repository, names: list[str]) -> Path | None:
    """Returns a temporary folder of sparse files, which have their true sizes and headers, or None on failure."""
    import httpx

    folder = Path(tempfile.mkdtemp(prefix="outlast-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        for name in names:
            if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
                raise ValueError(f"{name} is outside the repository")
            _fetch_header(repository, name, path)
    except (httpx.HTTPError, InvalidInputError, OSError, KeyError, ValueError) as error:
        logger.info("Downloading all of %s, since its header could not be fetched alone: %s", names[0], error)
        return None
    return folder


def _fetch_header(repository: Repository, name: str, path: Path) -> None:
    import httpx
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repository.name, name, revision=repository.revision)
    headers = build_hf_headers(token=repository.token) | {"Accept-Encoding": "identity"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as reply, path.open("wb") as file:
        size_bytes = int(reply.raise_for_status().headers["Content-Length"])
        file.truncate(size_bytes)
        next_try = _FIRST_TRY_BYTES
        for chunk in reply.iter_raw():
            file.write(chunk[: _FIRST_BYTES - file.tell()])
            if (fetched := file.tell()) >= min(next_try, _FIRST_BYTES, size_bytes):
                file.flush()
                if fetched == size_bytes or _has_header(path, fetched):
                    return
                if fetched >= _FIRST_BYTES:
                    break
                next_try *= 4
    raise ValueError(f"{name} has no header in its first {_FIRST_BYTES:,} bytes")


def _has_header(path: Path, fetched_bytes: int) -> bool:
    """The zeros after a part of a header may parse too, but then the tensors begin past what was fetched."""
    try:
        return any(tensor.offset <= fetched_bytes for tensor in read_header(path).tensors.values())
    except InvalidInputError:
        return False

"""Reads the images that a conversation names by URL, within the operator's limits."""

import asyncio
import base64
import binascii
import urllib.parse
import urllib.request
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from outlast.frontend.images.decoding import read_file
from outlast.frontend.images.urls import MAX_BYTES, Limits, refusal


class Media(Limits):
    @staticmethod
    def fetcher() -> Callable[[str, Limits, Callable[[int], None]], Awaitable[bytes]]:
        """Imports the HTTP client, which would only slow the start of a model that takes no images."""
        from outlast.frontend.images.fetching import fetch

        return fetch

    async def read_all(self, images: Sequence[Any], on_bytes: Callable[[int], None] = lambda size: None) -> list[Any]:
        """Replaces each URL with its bytes. `on_bytes` is told the size of all data that was not in the request."""
        return [await self._read(image.strip(), on_bytes) if isinstance(image, str) else image for image in images]

    def read_all_now(self, images: Sequence[Any]) -> list[Any]:
        """A blocking `read_all`, which also works on a thread that is running an event loop."""
        if not any(isinstance(image, str) for image in images):
            return list(images)
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(asyncio.run, self.read_all(images)).result()

    async def _read(self, url: str, on_bytes: Callable[[int], None]) -> bytes:
        match url[:6].lower().partition(":")[0]:
            case "data":
                return await asyncio.to_thread(_read_data_url, url)
            case "file":
                data = await asyncio.to_thread(self._read_file_url, url)
                on_bytes(len(data))
                return data
            case "http" | "https":
                return await self.fetcher()(url, self, on_bytes)
            case _:
                raise refusal(url, "needs a URL that begins with data:, http:, https: or file:")

    def _read_file_url(self, url: str) -> bytes:
        if self.local_folder is None:
            raise refusal(url, "is a local file, and those are read only under allowed_local_media_path")
        try:
            parts = urllib.parse.urlsplit(url)
            named = ("" if parts.netloc == "localhost" else parts.netloc) + parts.path
            path = Path(urllib.request.url2pathname(named)).resolve()
        except (OSError, ValueError, RuntimeError) as error:
            raise refusal(url, f"has no valid path ({error})") from None
        if not path.is_relative_to(self.local_folder):
            raise refusal(url, "is outside allowed_local_media_path")
        return read_file(path, MAX_BYTES)


def _read_data_url(url: str) -> bytes:
    """Decodes a data: URL. A wrong image MIME type is harmless, since the format is detected from the bytes."""
    header, _, payload = url.partition(",")
    if header[5:].lower().startswith(("video/", "audio/")):
        raise refusal(header, "is video or audio, and Outlast takes only images")
    data = urllib.parse.unquote_to_bytes(payload.encode(errors="replace"))
    if not header.lower().endswith(";base64"):
        return data
    try:
        return base64.urlsafe_b64decode(data + b"==")
    except binascii.Error as error:
        raise refusal(header, f"is not valid base64 ({error})") from None

"""Reads the images that a conversation names by URL, within the operator's limits."""

import asyncio
import base64
import binascii
import functools
import ipaddress
import socket
import ssl
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import httpx

import outlast
from outlast.common.errors import InvalidInputError
from outlast.frontend.images.decoding import read_file

MAX_BYTES = 32 << 20  # of one image
MAX_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def _refuse(url: object, why: str) -> NoReturn:
    shown = str(url) if len(str(url)) <= 100 else f"{str(url)[:100]}..."
    raise InvalidInputError(f"The image at {shown!r} {why}.", "image_url")


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(parsed) & 0xFFFFFFFF) if parsed in _NAT64 else None
        if inner := parsed.ipv4_mapped or parsed.sixtofour or translated:
            return is_public(str(inner))
        if parsed.is_site_local:
            return False
    return parsed.is_global and not (parsed.is_multicast or parsed.is_reserved)


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # tens of milliseconds


async def resolve_host(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


@dataclass(frozen=True, kw_only=True)
class Media:
    local_folder: Path | None = None
    domains: tuple[str, ...] = ()  # empty for any
    allows_private: bool = False
    timeout_s: float = 10.0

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
                return await self._fetch(url, on_bytes)
            case _:
                _refuse(url, "needs a URL that begins with data:, http:, https: or file:")

    def _read_file_url(self, url: str) -> bytes:
        if self.local_folder is None:
            _refuse(url, "is a local file, and those are read only under allowed_local_media_path")
        try:
            parts = urllib.parse.urlsplit(url)
            named = ("" if parts.netloc == "localhost" else parts.netloc) + parts.path
            path = Path(urllib.request.url2pathname(named)).resolve()
        except (OSError, ValueError, RuntimeError) as error:
            _refuse(url, f"has no valid path ({error})")
        if not path.is_relative_to(self.local_folder):
            _refuse(url, "is outside allowed_local_media_path")
        return read_file(path, MAX_BYTES)

    async def _fetch(self, url: str, on_bytes: Callable[[int], None]) -> bytes:
        try:
            # No proxy, which would resolve the name again, and no compression, which hides the size.
            async with (
                asyncio.timeout(self.timeout_s),
                httpx.AsyncClient(trust_env=False, timeout=None, verify=_tls()) as client,
            ):
                target = httpx.URL(url)
                for _ in range(MAX_REDIRECTS + 1):
                    reply = await self._open(client, target)
                    if not reply.has_redirect_location:
                        return await _read_body(url, reply, on_bytes)
                    await reply.aclose()
                    target = target.join(reply.headers["location"])
        except TimeoutError:
            _refuse(url, f"took longer than {self.timeout_s:g} s to fetch (VLLM_IMAGE_FETCH_TIMEOUT)")
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError, OverflowError) as error:
            _refuse(url, f"could not be fetched: {error or type(error).__name__}")
        _refuse(url, f"redirects more than {MAX_REDIRECTS} times")

    async def _open(self, client: httpx.AsyncClient, url: httpx.URL) -> httpx.Response:
        """Sends a GET to the very address that was checked, which prevents DNS rebinding."""
        host = url.raw_host.decode()
        if url.scheme not in ("http", "https") or not host or not 0 < (url.port or 80) < 65536:
            _refuse(url, "has no valid http or https URL")
        if self.domains and host not in self.domains:
            _refuse(url, "is not in allowed_media_domains")
        addresses = await resolve_host(host, url.port or 0)
        if not (self.allows_private or all(map(is_public, addresses))):
            _refuse(url, "is at a private address, which only allow_private_media_urls permits")
        headers = {
            "Host": url.netloc.decode(),
            "Accept-Encoding": "identity",
            "User-Agent": f"outlast/{outlast.__version__}",
        }
        for address in addresses:
            request = httpx.Request(
                "GET", url.copy_with(host=address), headers=headers, extensions={"sni_hostname": host}
            )
            try:
                return await client.send(request, stream=True)
            except httpx.ConnectError:
                if address == addresses[-1]:
                    raise
        _refuse(url, "has no address")


async def _read_body(url: str, reply: httpx.Response, on_bytes: Callable[[int], None]) -> bytes:
    if not reply.is_success:
        _refuse(url, f"could not be fetched: the server answered {reply.status_code}")
    body = bytearray()
    async for part in reply.aiter_raw():
        body += part
        if max(len(body), int(reply.headers.get("content-length", 0))) > MAX_BYTES:
            _refuse(url, f"is larger than the limit of {MAX_BYTES:,} bytes")
        on_bytes(len(part))
    return bytes(body)


def _read_data_url(url: str) -> bytes:
    """Decodes a data: URL. A wrong image MIME type is harmless, since the format is detected from the bytes."""
    header, _, payload = url.partition(",")
    if header[5:].lower().startswith(("video/", "audio/")):
        _refuse(header, "is video or audio, and Outlast takes only images")
    data = urllib.parse.unquote_to_bytes(payload.encode(errors="replace"))
    if not header.lower().endswith(";base64"):
        return data
    try:
        return base64.urlsafe_b64decode(data + b"==")
    except binascii.Error as error:
        _refuse(header, f"is not valid base64 ({error})")

"""Fetches an image over HTTP, from a public address unless the operator allows others."""

import asyncio
import functools
import ipaddress
import socket
import ssl
from collections.abc import Callable

import httpx

import outlast
from outlast.frontend.images.urls import MAX_BYTES, Limits, refusal

MAX_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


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


async def fetch(url: str, limits: Limits, on_bytes: Callable[[int], None]) -> bytes:
    try:
        # No proxy, which would resolve the name again, and no compression, which hides the size.
        async with (
            asyncio.timeout(limits.timeout_s),
            httpx.AsyncClient(trust_env=False, timeout=None, verify=_tls()) as client,
        ):
            target = httpx.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                reply = await _open(client, target, limits)
                if not reply.has_redirect_location:
                    return await _read_body(url, reply, on_bytes)
                await reply.aclose()
                target = target.join(reply.headers["location"])
    except TimeoutError:
        raise refusal(url, f"took longer than {limits.timeout_s:g} s to fetch (VLLM_IMAGE_FETCH_TIMEOUT)") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError, OverflowError) as error:
        raise refusal(url, f"could not be fetched: {error or type(error).__name__}") from None
    raise refusal(url, f"redirects more than {MAX_REDIRECTS} times")


async def _open(client: httpx.AsyncClient, url: httpx.URL, limits: Limits) -> httpx.Response:
    """Sends a GET to the very address that was checked, which prevents DNS rebinding."""
    host = url.raw_host.decode()
    if url.scheme not in ("http", "https") or not host or not 0 < (url.port or 80) < 65536:
        raise refusal(url, "has no valid http or https URL")
    if limits.domains and host not in limits.domains:
        raise refusal(url, "is not in allowed_media_domains")
    addresses = await resolve_host(host, url.port or 0)
    if not (limits.allows_private or all(map(is_public, addresses))):
        raise refusal(url, "is at a private address, which only allow_private_media_urls permits")
    headers = {
        "Host": url.netloc.decode(),
        "Accept-Encoding": "identity",
        "User-Agent": f"outlast/{outlast.__version__}",
    }
    for address in addresses:
        request = httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions={"sni_hostname": host})
        try:
            return await client.send(request, stream=True)
        except httpx.ConnectError:
            if address == addresses[-1]:
                raise
    raise refusal(url, "has no address")


async def _read_body(url: str, reply: httpx.Response, on_bytes: Callable[[int], None]) -> bytes:
    if not reply.is_success:
        raise refusal(url, f"could not be fetched: the server answered {reply.status_code}")
    body = bytearray()
    async for part in reply.aiter_raw():
        body += part
        if max(len(body), int(reply.headers.get("content-length", 0))) > MAX_BYTES:
            raise refusal(url, f"is larger than the limit of {MAX_BYTES:,} bytes")
        on_bytes(len(part))
    return bytes(body)

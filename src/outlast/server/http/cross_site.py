"""Keeps other sites' web pages from using the server through the browser of someone who can reach it.

A page can POST to any address (CSRF), and the browser then names the page in Origin. A page can also point its own
domain at this machine (DNS rebinding), and the browser then gives that domain in Host.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from outlast.protocols.errors import StatusError
from outlast.server.http.bodies import error_response
from outlast.server.options import ServerOptions
from outlast.server.state import TENANT

_PRIVATE_SUFFIXES = (".localhost", ".localdomain", ".local", ".internal")  # nobody can register these
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
_PAGE_HEADER = "x-outlast-page"  # another site's page could send it only after a CORS preflight


class RefuseOtherSites:
    """Checks Host and Origin. A request with a valid API key passes, since another site's page knows no key."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._origins = app, options.allowed_origins or []
        self._checks_every_host = bool(options.allowed_hosts)
        own = [*(options.allowed_hosts or ()), options.host or "", socket.gethostname()]
        self._names = {_name_in(each.rpartition("://")[2]) for each in (*own, *self._origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cause = None if scope["type"] != "http" or scope.get(TENANT) else self._refusal_reason(scope)
        await (error_response(StatusError(403, cause), scope) if cause else self._app)(scope, receive, send)

    def _refusal_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own_host(host, scope, headers):
            return f"The Host {host[:200]!r} is not a name of this server. Add it to --allowed-hosts."
        if origin and not {origin, "*"}.intersection(self._origins) and _is_other_site(origin, host, headers):
            return f"Pages from {origin[:200]!r} may not use this server. Add that to --allowed-origins."
        return None

    def _is_own_host(self, host: str, scope: Scope, headers: Headers) -> bool:
        name = _name_in(host)
        if {name, "*"} & self._names or "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _address(name):
            return True
        if self._checks_every_host:
            return False
        # On other interfaces, and behind a proxy, the server has names that it cannot know.
        local = _address((scope.get("server") or [""])[0])
        return not (local and local.is_loopback) or _is_proxied(scope, headers)


def _name_in(host: str) -> str:
    """Strips the port from a host. A host that cannot be parsed is returned unchanged."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return host


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return None


def _is_proxied(scope: Scope, headers: Headers) -> bool:
    """Whether a proxy sent the request. A page can forge a proxy's headers, but not remove Connection: keep-alive."""
    has_signs = scope["http_version"] == "1.0" or any(name in headers for name in _PROXY_HEADERS)
    return has_signs and "keep-alive" not in headers.get("connection", "").lower()


def _is_other_site(origin: str, host: str, headers: Headers) -> bool:
    scheme, _, site = origin.lower().partition("://")
    if site and scheme not in ("http", "https"):  # an installed app or a browser's extension
        return False
    relation = headers.get("sec-fetch-site")  # which browsers send to localhost and over HTTPS
    if relation == "same-origin" or _PAGE_HEADER in headers:
        return False
    # A proxy may pass the host on without its port, or in a header of its own.
    hosts = {host.lower(), headers.get("x-forwarded-host", "").lower()} - {""}
    return bool(relation) or hosts.isdisjoint((site, _name_in(site)))

"""HTTP requests to an OpenAI-compatible server, with every failure as an error that a person can act on."""

import contextlib
import json
from collections.abc import Generator, Iterator
from typing import Any

import httpx

from outlast.cli.chat.model import TooLongError
from outlast.common.errors import InvalidInputError, OutlastError

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_MAX_ERROR_CHARACTERS = 500


class ServerError(OutlastError):
    """The server cannot be reached, or has failed to answer."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        root = _root_of(url)
        self.address = str(root.copy_with(userinfo=b""))  # to be shown, so without a password
        if api_key and not api_key.isprintable():
            raise InvalidInputError("The API key has a control character in it.", "api_key")
        self._has_key = bool(api_key)
        try:
            self._http = httpx.Client(
                base_url=root,
                headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
                trust_env=root.host not in _LOOPBACK,  # a proxy would look for the server on its own machine
            )
        except (httpx.InvalidURL, ImportError, OSError, ValueError) as error:
            raise ServerError(f"The environment's proxy or SSL_CERT_FILE cannot be used: {error}") from None

    def close(self) -> None:
        self._http.close()

    def read(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        with self._request(path, body, wait_s=30) as response:
            return response.read()

    def events(self, path: str, body: dict[str, Any]) -> Generator[bytes, None, None]:
        """Yields the data of each server-sent event. It waits as long as a model takes to load or to read a prompt."""
        with self._request(path, body, wait_s=None) as response:
            rest = b""
            for received in response.iter_bytes():  # iter_lines would also split at U+2028, inside a JSON string
                *lines, rest = (rest + received).split(b"\n")
                yield from (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))

    @contextlib.contextmanager
    def _request(self, path: str, body: dict[str, Any] | None, wait_s: float | None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(
                "POST" if body else "GET",
                path,
                content=json.dumps(body) if body else None,
                headers={"Content-Type": "application/json"},
                timeout=httpx.Timeout(wait_s, connect=10),
            ) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise ServerError(f"No server answers at {self.address} ({error}). Is `outlast serve` running?") from None
        except httpx.TimeoutException:
            raise ServerError(f"The server at {self.address} has not answered in {wait_s} s.") from None
        except httpx.HTTPError:
            raise self.lost_connection() from None

    def lost_connection(self) -> ServerError:
        return ServerError(f"The connection to {self.address} was lost.")

    def _refusal(self, response: httpx.Response) -> OutlastError:
        status, message, parameter = response.status_code, f"{response.reason_phrase}.", None
        with contextlib.suppress(ValueError, LookupError, TypeError):  # a proxy's error is a page
            error = json.loads(response.read())["error"]
            message = message_of(error)
            parameter = error["param"]
        if status == httpx.codes.UNAUTHORIZED:
            problem = "has refused the API key" if self._has_key else "needs an API key"
            return ServerError(f"The server at {self.address} {problem}. Set --api-key or VLLM_API_KEY.")
        if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE or parameter == "prompt" or "context length" in message:
            return TooLongError(message)
        if status == httpx.codes.BAD_REQUEST:
            return InvalidInputError(message, parameter)
        hint = " /model lists the models and switches." if parameter == "model" else ""
        return ServerError(f"{self.address} answered {response.url.path} with {status}: {message}{hint}")


def message_of(error: object) -> str:
    """The text of a body's `error`, which is an object or a string."""
    return str(error.get("message", error) if isinstance(error, dict) else error)[:_MAX_ERROR_CHARACTERS]


def _root_of(url: str) -> httpx.URL:
    """Accepts an address with or without http:// and /v1, and keeps a proxy's path before that."""
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
        if parsed.scheme in ("http", "https") and parsed.host.encode("idna") and 0 <= (parsed.port or 0) < 1 << 16:
            path = parsed.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
            return parsed.copy_with(path=path, query=None, fragment=None)
    raise InvalidInputError("--url must be an address such as localhost:8000 or https://example.com/v1.", "url")

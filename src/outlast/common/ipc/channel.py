"""Length-prefixed msgpack over a socket. A frame that is truncated by the peer's death is never decoded."""

import contextlib
import errno
import socket
from typing import Any

import msgspec

from outlast.common import machine

_HEADER_BYTES = 8
_READ_BYTES = 1 << 18


class Channel:
    """A non-blocking message channel. Its owner polls `socket`, then calls `flush` and `fill`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        # macOS would buffer 8 KiB, and a busy worker would then get only that much of an image in each step.
        with contextlib.suppress(OSError):  # which it raises if the peer is gone already
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                connection.setsockopt(socket.SOL_SOCKET, option, _READ_BYTES)
        self.socket = connection
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outgoing)

    def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        self._outgoing += len(body).to_bytes(_HEADER_BYTES, "little")
        self._outgoing += body
        self.flush()

    def flush(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing, machine.NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno != errno.ENOTCONN:
                raise
            self._outgoing.clear()  # `fill` reports the disconnect, after the peer's final messages

    def fill(self) -> bool:
        """Buffers the bytes that have arrived. Returns False once the peer is gone."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self._incoming += data
        return bool(data)

    def take(self, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
        """Returns the next complete message, or None."""
        end = _HEADER_BYTES + int.from_bytes(self._incoming[:_HEADER_BYTES], "little")
        if len(self._incoming) < end:
            return None
        body = self._incoming[_HEADER_BYTES:end]
        del self._incoming[:end]
        return decoder.decode(body)

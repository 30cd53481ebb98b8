"""Length-prefixed msgpack over a socket. A frame that is truncated by the peer's death is never decoded."""

import socket
from typing import Any

import msgspec

_HEADER_BYTES = 8
_READ_BYTES = 1 << 18


class Channel:
    """A non-blocking message channel. Its owner polls `socket`, then calls `flush` and `fill`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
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
                del self._outgoing[: self.socket.send(self._outgoing, getattr(socket, "MSG_NOSIGNAL", 0))]
        except BlockingIOError:
            pass
        except ConnectionError:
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

"""Length-prefixed msgpack over a socket. A frame cut short by a death is never decoded."""

import socket
from typing import Any

import msgspec

_HEADER_BYTES = 8
_READ_BYTES = 1 << 18


class Channel:
    """Never blocks: the owner waits on `socket`, then calls `flush` and `fill`."""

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
            self._outgoing.clear()  # `fill` reports the end, after the peer's last words

    def fill(self) -> bool:
        """Reads what has arrived. False once the peer is gone."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self._incoming += data
        return bool(data)

    def take(self, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
        """The next whole message, or None."""
        end = _HEADER_BYTES + int.from_bytes(self._incoming[:_HEADER_BYTES], "little")
        if len(self._incoming) < end:
            return None
        body = self._incoming[_HEADER_BYTES:end]
        del self._incoming[:end]
        return decoder.decode(body)

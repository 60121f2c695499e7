"""Messages between a parent and a worker, over a connection of `multiprocessing`."""

import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

# The subjects of messages that are not the name of a method.
START, SHARE, RESULT, ERROR = "<start>", "<share>", "<result>", "<error>"


def pipe() -> tuple[Connection, Connection]:
    """As `multiprocessing.Pipe`, but of sockets on Windows too, so that `select` can wait."""
    one, other = socket.socketpair()
    one.setblocking(True)
    other.setblocking(True)
    return Connection(one.detach()), Connection(other.detach())


@contextmanager
def as_socket(connection: Connection) -> Iterator[socket.socket]:
    """Borrow the socket under a connection."""
    borrowed = socket.socket(fileno=connection.fileno())
    try:
        borrowed.setblocking(True)  # The program may have set a default timeout.
        yield borrowed
    finally:
        borrowed.detach()


class Channel:
    """One end of a pipe. A message is a subject and a pickled body, which may be empty."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._sent = self._received = ""  # The last subjects.

    def send(self, subject: str, body: bytes = b"") -> None:
        """Send one message."""
        # Steps and their answers repeat one subject. An empty message stands for that, since it
        # takes one system call to read instead of two.
        repeats = subject == self._sent and not body
        self.connection.send_bytes(b"" if repeats else subject.encode() + b" " + body)
        self._sent = subject

    def receive(self) -> tuple[str, bytes]:
        """Wait for one message. Raises `EOFError` or `OSError` if the other end has gone."""
        if not (message := self.connection.recv_bytes()):
            return self._received, b""
        subject, _, body = message.partition(b" ")
        self._received = subject.decode()
        return self._received, body

    def set_timeout(self, seconds: float | None) -> None:
        """Make `send` and `receive` raise if the other end stalls for that long in mid-message.

        The system keeps the time. Python's own timeouts would add a system call to every message.
        """
        millis = max(1, round(1000 * seconds)) if seconds and seconds < 1e6 else 0
        timeval = struct.pack("ll", millis // 1000, millis % 1000 * 1000)
        limit = struct.pack("L", millis) if sys.platform == "win32" else timeval
        with as_socket(self.connection) as own:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

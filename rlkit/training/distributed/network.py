"""The network interface by which the machines of a job reach each other."""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_VARIABLE = "GLOO_SOCKET_IFNAME"
_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.


@contextmanager
def routed_interface() -> Iterator[None]:
    """Meanwhile, have gloo use the interface that leads to the first machine, unless one is named.

    Otherwise it tells the others the address of this host's name. On Debian and Ubuntu that is
    127.0.1.1, which no other machine can reach.
    """
    spread = os.environ.get("LOCAL_WORLD_SIZE") != os.environ["WORLD_SIZE"]
    name = spread and _VARIABLE not in os.environ and _interface_to(os.environ.get("MASTER_ADDR"))
    if name:
        os.environ[_VARIABLE] = name
    try:
        yield
    finally:
        if name:
            del os.environ[_VARIABLE]


def _interface_to(host: str | None) -> str | None:
    if sys.platform != "linux" or not host:
        return None
    import fcntl

    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # It only chooses a route, and sends nothing.
        own = probe.getsockname()[0]
        for _, name in () if own.startswith("127.") else socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == own:
                    return name
    return None

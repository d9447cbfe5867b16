"""Carries Python's TCP over Unix sockets, for kernels whose Landlock cannot limit TCP to the relay's port.

There the filter refuses every TCP socket. A port becomes a file in a folder, so only our own listeners can be reached.
"""

import errno
import os
import socket
from typing import Any

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_FREE_PORTS = range(49152, 65536)


def carry_tcp_locally(folder: str, relay_port: int, relay_path: str) -> None:
    """Replaces the methods of `socket.socket` in this process for good."""
    real: Any = socket.socket.__base__
    real_init = socket.socket.__init__

    def is_carried(sock: socket.socket, address: Any) -> bool:
        return sock.family == socket.AF_UNIX and isinstance(address, tuple)

    def init(sock: socket.socket, family: int = -1, type: int = -1, proto: int = -1, fileno: int | None = None) -> None:
        if fileno is None and family in (-1, socket.AF_INET, socket.AF_INET6) and type in (-1, socket.SOCK_STREAM):
            family, proto = socket.AF_UNIX, 0
        real_init(sock, family, type, proto, fileno)

    def connect(sock: socket.socket, address: Any) -> None:
        if is_carried(sock, address):
            host, port = address[:2]
            address = relay_path if port == relay_port else f"{folder}/{port}"
            if host not in _LOOPBACK or not os.path.exists(address):
                raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        real.connect(sock, address)

    def connect_ex(sock: socket.socket, address: Any) -> int:
        try:
            connect(sock, address)
        except OSError as error:
            return error.errno or errno.EIO
        return 0

    def bind(sock: socket.socket, address: Any) -> None:
        if is_carried(sock, address):
            port = address[1] or next(free for free in _FREE_PORTS if not os.path.exists(f"{folder}/{free}"))
            address = f"{folder}/{port}"
            if os.path.exists(address):  # A closed socket leaves its file, while its port would be free.
                os.unlink(address)
        real.bind(sock, address)

    def getsockname(sock: socket.socket) -> Any:
        name = real.getsockname(sock)
        is_port = isinstance(name, str) and os.path.dirname(name) == folder
        return (_LOOPBACK[0], int(os.path.basename(name))) if is_port else name

    def setsockopt(sock: socket.socket, level: int, *rest: Any) -> None:
        if sock.family != socket.AF_UNIX or level == socket.SOL_SOCKET:
            real.setsockopt(sock, level, *rest)

    os.makedirs(folder, exist_ok=True)
    for method in (init, connect, connect_ex, bind, getsockname, setsockopt):
        setattr(socket.socket, "__init__" if method is init else method.__name__, method)

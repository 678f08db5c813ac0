"""Loopback ports that stay ours while their server starts, dies and restarts."""

import socket
import sys

LOOPBACK = "127.0.0.1"


class Port:
    """A free port, reserved until `release()`.

    Linux lets a server with SO_REUSEADDR listen on a port that is bound but not listening, and
    never hands that port to anyone who asks for a free one. The BSDs allow no such sharing, so
    there the port is only known to have been free.
    """

    def __init__(self, host: str = LOOPBACK) -> None:
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind((host, 0))
        self.number: int = self._socket.getsockname()[1]
        if sys.platform != "linux":
            self.release()

    def release(self) -> None:
        self._socket.close()


def address(host: str, port: int) -> str:
    """The host and port as a URL spells them."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

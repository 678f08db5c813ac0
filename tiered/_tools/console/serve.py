"""The console on a port of its own."""

import secrets
import socket
from collections.abc import Callable

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware

from tiered._base.errors import TieredError
from tiered._tools.console.app import Console

_LOOPBACK = "127.0.0.1"


def serve(console: Console, port: int, announce: Callable[[str], object]) -> None:
    """Until it is interrupted. The link works from the moment it is announced."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise TieredError(f"cannot listen on port {port}: {error.strerror}") from None
    with listener:
        port = listener.getsockname()[1]
        console.token = secrets.token_urlsafe(24)
        # Against DNS rebinding, where another site points its own name at this address.
        app = TrustedHostMiddleware(console, [_LOOPBACK, "localhost"], www_redirect=False)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="warning",  # The access log would show the token.
            timeout_graceful_shutdown=2,
        )
        console.watch.start()
        announce(f"http://{_LOOPBACK}:{port}/?token={console.token}")
        uvicorn.Server(config).run([listener])

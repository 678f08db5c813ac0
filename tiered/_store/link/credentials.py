"""Who a link logs in as, and the renewal of a provider's token.

A streaming provider is polled like any other. It keeps a single callback, which may be that of the
application's own client, and the thread that would call it does not survive a fork.
"""

from collections.abc import Mapping
from typing import Any

from tiered._base.budget import Unavailable
from tiered._store.link.protocol import Argument
from tiered._store.link.resp import pack

# Entra's libraries offer the next token five minutes ahead, and an IAM token lasts fifteen.
POLL_SECONDS = 60.0


class Credentials:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.provider = options.get("credential_provider")
        self.last: tuple[Argument, ...] | None = None
        # The AUTH command for the connections that are older than it. Compared by identity.
        self.renewal = b""

    def fetch(self) -> tuple[Argument, ...]:
        """The user and password, or nothing. May block."""
        user, password = self.options.get("username"), self.options.get("password")
        if self.provider:
            try:
                user, password = (None, *self.provider.get_credentials())[-2:]
            except Exception as error:  # Its text may hold a secret.
                cause = f"the credential provider raised {type(error).__name__}"
                raise Unavailable(cause, misconfigured=True) from None
        login = (user or "default", password or "") if user or password else ()
        if self.last is None:
            self.last = login
        return login

    def poll(self) -> None:
        if (login := self.fetch()) and login != self.last:
            self.last, self.renewal = login, pack(("AUTH", *login))

    def refused(self) -> None:
        """Redis refused the renewal. Connections keep their earlier login until the next poll."""
        self.last = ()

"""One call's runtime and the time that it may still spend waiting for Redis."""

from collections.abc import Callable

from tiered._base.runtime import Runtime


class Budget:
    __slots__ = ("left", "runtime", "timeout")

    # See `BusyBudget`.
    meanwhile: Callable[[], object] | None = None

    def __init__(self, runtime: Runtime, timeout: float) -> None:
        self.runtime = runtime
        self.timeout = timeout
        # Whoever waits for Redis subtracts the wait. Loaders and queues cost nothing.
        self.left = timeout


class BusyBudget(Budget):
    """For a caller with work to do once its request is sent, while Redis is busy with it."""

    __slots__ = ("meanwhile",)

    def __init__(self, budget: Budget, meanwhile: Callable[[], object]) -> None:
        self.runtime, self.timeout, self.left = budget.runtime, budget.timeout, budget.left
        self.meanwhile = meanwhile


class NoReply(Exception):
    """This call has to do without Redis, which says nothing about other calls."""


class Held(NoReply):
    """Redis greets a new connection and lets the command wait, as a failover does with writes."""


class TooLarge(NoReply):
    """The server takes no request of that size, and is well otherwise."""


class Unavailable(NoReply):
    """Redis is out of use for the whole node. The text names the cause and holds no secret."""

    def __init__(self, cause: str, *, misconfigured: bool = False) -> None:
        super().__init__(cause)
        # Waiting will not help: wrong credentials, a failed TLS check, a denied command.
        self.misconfigured = misconfigured

"""The part of `Invalidator` that does not depend on the ORM."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

from tiered._api.cache import Cache
from tiered._base.errors import ConfigError
from tiered._config.units import Duration, positive_seconds
from tiered.contrib._sql.relay import Database, Relay
from tiered.contrib._sql.rules import Rule
from tiered.contrib._sql.unit import Unit

_UNTRACKED: ContextVar[tuple[object, ...]] = ContextVar("tiered.untracked", default=())
_LAST_ROUND = 5.0


class BaseInvalidator:
    def __init__(self, cache: Cache, relay_every: Duration) -> None:
        if not isinstance(cache, Cache):
            raise ConfigError(f"Invalidator takes a Cache first, not a {type(cache).__name__}")
        self.cache = cache
        self._node = cache._node
        self._interval = positive_seconds(relay_every, "relay_every")
        self._relays: list[Relay] = []

    @contextlib.contextmanager
    def untracked(self) -> Iterator[None]:
        """The statements in the block invalidate nothing by themselves: `announce` their rows."""
        token = _UNTRACKED.set((*_UNTRACKED.get(), self))
        try:
            yield
        finally:
            _UNTRACKED.reset(token)

    def relay(self) -> int:
        """Send what waits in the outbox now, and block. Returns the number of outbox rows sent."""
        if not self._relays:
            raise ConfigError("this Invalidator has no outbox: give it outbox=")
        self._node.check_open()
        return sum(relay.run_once() for relay in self._relays)

    def close(self) -> None:
        """Stop watching and relaying. Transactions under way still send their invalidations."""
        for relay in self._relays:
            relay.stop(_LAST_ROUND)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tracks_now(self) -> bool:
        return self not in _UNTRACKED.get()

    def _add_relay(self, database: Database) -> Relay:
        relay = Relay(self._node, database, self._interval)
        self._relays.append(relay)
        return relay


def announce(
    unit: Unit, label: str, rules: Sequence[Rule], rows: Sequence[Mapping[str, Any]]
) -> None:
    """Declare what the rows stand for. With no rows, any row may have changed."""
    if not rules:
        raise ConfigError(f"{label} is not tracked: call track({label}, ...) first")
    for rule in rules:
        if not rows:
            unit.declare(rule.widened(""))
        for row in rows:
            if missing := [name for name in rule.names if name not in row]:
                unit.declare(rule.widened(f"a row was announced without {missing[0]!r}"))
            else:
                unit.declare(rule.targets([row[name] for name in rule.names]))


def check_rows(rows: Sequence[object]) -> None:
    for row in rows:
        if not isinstance(row, Mapping):
            raise TypeError(f"announce takes each row as a dict, not a {type(row).__name__}")

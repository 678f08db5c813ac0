"""A Django connection, for one `Invalidator`."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from django.db import transaction

from tiered._base.runtime import BLOCKING, drive
from tiered.contrib._sql.channel import Channel
from tiered.contrib._sql.core import Node
from tiered.contrib._sql.relay import Letter, Relay
from tiered.contrib._sql.rules import BoundRule
from tiered.contrib._sql.schema.catalog import Catalog
from tiered.contrib._sql.tables import Table, Tables
from tiered.contrib._sql.unit import Unit, join_fleet
from tiered.contrib.django._link import DjangoLink
from tiered.contrib.django._outbox import insert


class Watcher(Protocol):
    _node: Node
    _tables: Tables

    def _tracks_now(self) -> bool: ...

    def _relay_for(self, alias: str) -> Relay | None: ...

    def _catalog_for(self, alias: str) -> Catalog: ...

    def _related(self, model: Any) -> list[tuple[Any, list[BoundRule]]]: ...

    def _has_read(self, tables: list[Table], alias: str) -> None: ...

    def _rules_for(self, model: Any) -> list[tuple[Any, list[BoundRule]]]: ...


# By the alias of a database. The tuples are replaced, never changed.
WATCHERS: dict[str, tuple[Watcher, ...]] = {}


def watching(alias: str) -> list[Watcher]:
    return [each for each in WATCHERS.get(alias, ()) if not each._node.closed]


class DjangoChannel(DjangoLink, Channel):
    def __init__(self, connection: Any, watcher: Watcher) -> None:
        super().__init__(connection)
        self.watcher = watcher
        self.tables = watcher._tables
        self.catalog = watcher._catalog_for(connection.alias)
        self.open: dict[Watcher, Unit] = units_of(connection)

    def unit(self) -> Unit:
        watcher, connection = self.watcher, self.connection
        if watcher not in self.open:
            drive(join_fleet(watcher._node, BLOCKING))
            relay = watcher._relay_for(connection.alias)
            self.open[watcher] = Unit(watcher._node, relay, autocommit=connection.get_autocommit())
        self.open[watcher].use()
        return self.open[watcher]

    def take_unit(self) -> Unit | None:
        return self.open.pop(self.watcher, None)

    def send(self, unit: Unit) -> None:
        drive(unit.committed(BLOCKING))

    def _insert(self, letters: list[Letter]) -> None:
        insert(self, letters)


def units_of(connection: Any) -> dict[Watcher, Unit]:
    return vars(connection).setdefault("_tiered_units", {})  # type: ignore[no-any-return]


def is_lone(connection: Any) -> bool:
    """Whether no transaction is open: none of Django's, and none from a raw BEGIN."""
    units = units_of(connection).values()
    return bool(connection.get_autocommit()) and all(unit.autocommit for unit in units)


@contextlib.contextmanager
def in_a_transaction(connection: Any) -> Iterator[None]:
    """A lone write gets one, so that its rows are read, written and posted as one step."""
    if is_lone(connection):
        with transaction.atomic(using=connection.alias):
            yield
    elif connection.autocommit:
        # Django knows nothing of a raw BEGIN, and would refuse to lock rows.
        connection.autocommit = False
        try:
            yield
        finally:
            connection.autocommit = True
    else:
        yield

"""What the connections need of one `Invalidator`: its tables, catalogs, data sources and relays."""

import math
import re
import time
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import partial

from tiered._integration import Change, Kind, Node, Observer
from tiered.contrib._sql.databases import Database, Databases
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.relay import Relay
from tiered.contrib._sql.schema.catalog import Body, Catalog
from tiered.contrib._sql.schema.reach import Reach
from tiered.contrib._sql.sources import DataSource, DataSources, Predict
from tiered.contrib._sql.tables import Layout, Table
from tiered.contrib._sql.tags import CHOICE, SCHEMA, as_targets
from tiered.contrib._sql.text.parameters import marked
from tiered.contrib._sql.text.parsing import parse
from tiered.contrib._sql.text.steps import Step
from tiered.contrib._sql.text.words import names_in

# The statements that can read a view, if they have one of these words.
_QUERIES = {"SELECT", "WITH", "TABLE", "DECLARE", "COPY", "INSERT", "UPDATE", "DELETE", "MERGE"}
_SOURCE = re.compile(r"\b(?:FROM|TABLE|JOIN|USING)\b", re.I)
UNTRACKED: ContextVar[tuple["Tracker", ...]] = ContextVar("tiered.untracked", default=())


class Tracker(Observer):
    def __init__(
        self,
        node: Node,
        watched: Callable[[], Sequence[Database]],
        main: Callable[[], Database | None],
        predict: Predict,
        strict_tenants: bool,
    ) -> None:
        self.node = node
        self.databases = Databases(watched, main)
        self.sources = DataSources(node, self.databases, predict, strict=strict_tenants)
        # Replaced, never changed: other threads go through it.
        self.tracked: dict[str, Table] = {}
        # By table: when a write to it last failed, as it does on a row that another has just added.
        self.conflicts: dict[str, float] = {}
        self.excluded: set[str] = set()
        # The schema and the table of each model that names its schema, and so chooses no tenant.
        self.declared: frozenset[tuple[str, str]] = frozenset()
        self.described: dict[str, Body] = {}
        # By a database's `key`.
        self.relays: dict[object, Relay] = {}
        # For a statement's tables and source: what that source depends on.
        self.selectors_of: Callable[[Collection[str], DataSource], list[str]] = lambda *_: []
        # A migration has begun, which may run before the one that makes the outbox.
        self.is_migrating = False
        self._catalogs: dict[tuple[Database, str], Catalog] = {}
        self._by_tag: dict[str, Table] = {}
        self._written_by_old_nodes: set[Table] = set()

    def table(self, layout: Layout) -> Table:
        if (table := self.tracked.get(layout.name.lower())) is None:
            table = Table(layout)
            self.tracked = {**self.tracked, layout.name.lower(): table}
            self._by_tag[table.tags.any] = table
        table.learn(layout)
        if layout.schema:
            self.declared |= {(layout.schema.lower(), layout.name.lower())}
        self.forget()
        return table

    def catalog(self, database: Database, role: str) -> Catalog:
        catalog = self._catalogs.get((database, role))
        if catalog is None or catalog.expires < time.monotonic():
            catalog = self._catalogs[database, role] = Catalog(catalog)
        return catalog

    def hidden_calls(self, catalog: Catalog, db: RawConnection, step: Step) -> frozenset[str]:
        """Its `maybe_calls` that are routines, and the routines of its views that may write."""
        found = step.maybe_calls.intersection(self.described)
        # A look-up ahead of a statement that reads no table could change its answer, as for SHOW.
        may_ask = step.maybe_calls or (step.verb in _QUERIES and _SOURCE.search(step.code))
        if not may_ask or (step.looks_back and db.vendor == "mysql"):
            return found
        if (views := catalog.lookalikes(db, "view")) and (named := views & names_in(step.code)):
            about = partial(catalog.about, db)
            code = about(Reach(about, self.described).reading(named, ()).definitions)
            found |= {name for name, facts in code.items() if "volatile" in facts.traits}
        return found | step.maybe_calls & catalog.lookalikes(db)

    def note_unwatched(self, database: Database, sql: str, style: str) -> None:
        """A loader is about to run a statement on a database that no `Invalidator` watches."""
        statement = parse(marked(sql, database.vendor, style).shape()[0], database.vendor)
        names = {read.table for read in statement.reads} if statement else names_in(sql)
        for table in names & self.tracked.keys():
            self.sources.note_unwatched(database, table)

    def connected(self) -> None:
        if self.databases.main() is None:  # A test run has replaced the main database.
            self.sources.switch()

    def forget(self) -> None:
        """Drop what the catalogs have said, and the plans that were made from it."""
        self._catalogs, self.databases.copies = {}, {}

    def changed(self, change: Change, position: int | None) -> None:
        if position is None or change.kind is not Kind.TAG:
            return
        if SCHEMA in (tags := change.names):
            self.forget()
        for tag in tags if CHOICE in (joined := "".join(tags)) else ():
            if tag.startswith(CHOICE):
                self.sources.choices.setdefault(tag, -math.inf)
        # A node of version 0.2 sends none of the narrow tags that this one's loads depend on.
        if "/" not in joined and not self._by_tag.keys().isdisjoint(tags):
            self._written_by_old_nodes.update(filter(None, map(self._by_tag.get, tags)))
            self.node.wake()

    async def tend(self, budget: object) -> None:
        while self._written_by_old_nodes:
            narrow = [tag for tag in self._written_by_old_nodes.pop().tags.wide if "/" in tag]
            self.node.hand_over(self.node.queue(as_targets(narrow)))

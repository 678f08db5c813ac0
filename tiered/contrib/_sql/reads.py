"""Makes a load depend on what one of its statements reads, or keeps its value out of the cache."""

import contextlib
from collections.abc import Iterable
from typing import Any

from tiered._integration import Load
from tiered.contrib._sql.cursors import Call
from tiered.contrib._sql.outbox import TABLE
from tiered.contrib._sql.plan import Plan
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.schema.catalog import Facts, in_several_schemas
from tiered.contrib._sql.schema.locks import Touched
from tiered.contrib._sql.sources import DataSource
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.tags import ANY_CODE, row_tag, table_tag
from tiered.contrib._sql.text.parameters import Arguments
from tiered.contrib._sql.text.statement import Read, Verb

# A load that gets more rows from a query depends on columns, and not on rows.
_MOST_ROWS = 200


class StatementReads:
    """Made just before the statement runs. `loads` are around it, innermost first."""

    def __init__(self, db: RawConnection, plan: Plan, call: Call, loads: list[Load]) -> None:
        self._db, self._plan, self._call, self._loads = db, plan, call, loads
        self._tracker, self._alone = plan.tracker, plan.step.is_alone
        self.reading = plan.reading(db)
        self._reads = list(plan.statement.reads if plan.statement else ())
        # A loader that logs its work in a table does not depend on that table.
        for write in plan.writes:
            if write.verb is Verb.INSERT or "RETURNING" not in plan.step.code.upper():
                own = [read for read in self._reads if read.table == write.table]
                if len(own) == 1:
                    self._reads.remove(own[0])
        self._facts = plan.about(db, {read.table for read in self._reads} | self.reading.tables)
        self.reads_tables = bool(self._facts or self.reading.opaque)

    def note(self, source: DataSource, touched: Touched | None) -> None:
        """Call it after the statement. `touched` is what the database has said, if it was asked."""
        reading, load, tracker = self.reading, self._loads[0], self._tracker
        facts, hidden, traits = dict(self._facts), set(reading.tables), reading.traits
        if reading.opaque and touched and touched.read is not None:
            behind = self._plan.reach(self._db).reading(touched.read, ())
            hidden |= touched.read | behind.tables
            facts |= self._plan.about(self._db, hidden)
            traits = traits | behind.traits | ({"unshareable"} if touched.locks_rows else set())
            load.depends_on(map(table_tag, behind.definitions))
        elif reading.opaque:
            load.veto(f"what {reading.opaque} reads is not known: describe(...) tells")
        if "unshareable" in traits or not facts.keys().isdisjoint(self._db.temporary):
            load.veto()
        elif reading.missing:
            load.veto(f"the catalog has no table {min(reading.missing)}")
        if facts or reading.definitions or reading.opaque:
            tracker.sources.note_the_origin(load)
        load.depends_on([ANY_CODE] * bool(reading.opaque) + [*map(table_tag, reading.definitions)])
        personal = "personal" in traits
        locked = [("", table) for table in (touched and touched.read) or ()]
        ambiguous = reading.ambiguous | in_several_schemas(facts, locked)
        for each in self._loads if facts or personal or reading.definitions else ():
            selectors = tracker.selectors_of(facts, source)
            tracker.sources.check(
                each, self._db, source, facts, selectors, personal=personal, ambiguous=ambiguous
            )
        if self._plan.writes:  # The router's choice was for this statement, and not for the next.
            tracker.sources.note_a_route(by_router=False)
        for read in (*self._reads, *map(Read, hidden)):
            if table := tracker.tracked.get(read.table):
                load.depends_on(self._tags(table, read, facts[read.table]), table.tags.any)
            else:
                self._warn_of(read.table, facts[read.table])

    def _warn_of(self, name: str, facts: Facts) -> None:
        tracker = self._tracker
        followed = facts.views or facts.parents or "materialized" in facts.traits
        known = name == TABLE or name in tracker.excluded or name in tracker.described
        if facts.exists and not (followed or known or "temporary" in facts.traits):
            message = (
                f"a loader of namespace {self._loads[0].namespace!r} reads the table {name}, whose "
                "writes invalidate nothing: track it, or name it in track(..., exclude=)"
            )
            tracker.node.warn_once("unfollowed", name, message)

    def _tags(self, table: Table, read: Read, facts: Facts) -> Iterable[str]:
        tags, call = table.tags, self._call
        if not read.qualified <= facts.columns.keys():
            read = Read(read.table, read.pins)
        arguments = Arguments(self._plan.slots, call.runs)
        pins = read.pins if self._alone else {}
        columns = None if read.columns is None else read.columns & facts.columns.keys()
        if columns is not None and (not facts.columns or columns >= table.columns.keys()):
            columns = None
        wanted = None if columns is None else columns.difference(table.key)
        keys = arguments.pinned(pins, table.key)
        if keys is not None and (found := tags.of_rows([[*k.values()] for k in keys], wanted)):
            return found
        if (found := self._by_rule(table, arguments, pins)) is not None:
            return found
        name, new_rows = "", tags.of_new_rows()
        indexed = tags.narrowing(pins.keys() & facts.indexed)
        for each in sorted(indexed, key=lambda n: _breadth(n, table, facts)):
            if found := tags.of_new_rows(each, arguments.of(pins[each])):
                name, new_rows = each, found
                break
        if (returned := self._returned(table, read)) is not None:
            filters = (read.filters & facts.columns.keys()).difference(table.key, [name])
            # A write of a whole row also gives the pinned column a value.
            entering = tags.of_columns(filters, whole_rows=bool(filters) and not name)
            if rows := tags.of_rows(returned, wanted):
                return [*rows, *new_rows, *entering]
        if wanted is None and name and facts.columns:  # So that other values' inserts pass it by.
            wanted = frozenset(facts.columns)
        return [tags.any] if wanted is None else [*new_rows, *tags.of_columns(wanted)]

    def _by_rule(self, table: Table, arguments: Arguments, pins: Any) -> list[str] | None:
        """A rule has the old and new values of each written row looked up, so they can be named."""
        in_its_namespace = False
        for rule, columns in table.rules:
            own = [c.name for c in columns or () if c.table == table.name.lower()]
            rows = arguments.pinned(pins, own) if columns and len(own) == len(columns) else None
            if rows is None:
                in_its_namespace |= rule.namespace == self._loads[0].namespace
                continue
            with contextlib.suppress(TypeError, ValueError):
                return [table.tags.unruled, *(row_tag(columns or (), [*r.values()]) for r in rows)]
        # With a rule in place of `track(model)`, the user has said what its own keys depend on.
        return [] if in_its_namespace and not table.is_followed and not pins else None

    def _returned(self, table: Table, read: Read) -> list[list[Any]] | None:
        """The primary keys in the result."""
        positions = self._call.positions(read.outputs, table.key) if self._alone else None
        if not positions or (rows := self._call.rows(_MOST_ROWS)) is None:
            return None
        keys = {tuple(row[at] for at in positions): None for row in rows}
        return [list(key) for key in keys if None not in key]


def _breadth(name: str, table: Table, facts: Facts) -> tuple[Any, ...]:
    """Sorts first the column in which the fewest rows are likely to share a value."""
    is_flag = name in table.columns and table.columns[name].kind is bool
    return {name} not in facts.unique, is_flag, name not in facts.indexed_alone, name

"""All that follows from a statement's text and the catalog, worked out once for each text."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property

from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.rows.table_write import TableWrite
from tiered.contrib._sql.schema.catalog import (
    CLOCK,
    PERSONAL,
    UNSHAREABLE,
    Catalog,
    Facts,
    in_several_schemas,
)
from tiered.contrib._sql.schema.reach import Reach, Reading, Writing
from tiered.contrib._sql.text.definitions import Definition, definition_of
from tiered.contrib._sql.text.parameters import Key, Marked, marked
from tiered.contrib._sql.text.parsing import parse
from tiered.contrib._sql.text.statement import Statement, Verb, Write
from tiered.contrib._sql.text.steps import Effect, Step
from tiered.contrib._sql.text.words import calls_in, code_of
from tiered.contrib._sql.tracker import Tracker

_DROP = {"drop", "truncate", "temporary", "table", "if", "exists"}
_MIGRATIONS = re.compile(r"\b(?:django_migrations|alembic_version)\b")


class Plan:
    """It holds no connection, so the methods that may have to ask the catalog are given one."""

    def __init__(
        self, tracker: Tracker, catalog: Catalog, step: Step, db: RawConnection, style: str | None
    ) -> None:
        self.step = step = step._replace(calls=step.calls | tracker.hidden_calls(catalog, db, step))
        self._tracker = tracker
        self._catalog = catalog
        self._vendor = db.vendor
        self._style = style
        self._reading: Reading | None = None
        self.is_migration = step.effect is Effect.DEFINE or bool(_MIGRATIONS.search(step.code))
        self.definition: Definition | None = None
        self.writes: list[Write] = []
        self.table_writes: list[TableWrite] = []
        self.writing = Writing()
        if step.effect is Effect.DEFINE:
            self.definition = definition_of(step.code, step.verb, db.vendor)
        if tracker.tracked or step.calls:
            self._plan_writes(db)
        writing, tracked = self.writing, tracker.tracked
        beyond = [tracked[name] for name in writing.tables if name in tracked]
        tables = [*(each.table for each in self.table_writes), *beyond]
        # A rule names columns of a table that it writes.
        self.needs_rows = any(each.needs_rows for each in tables)
        runs_code = (
            writing.opaque or writing.triggered or writing.sets or "set_config" in step.calls
        )
        # It writes only what it says, and nothing has to be done before it.
        self.is_simple = (
            step.verb in ("INSERT", "UPDATE", "DELETE")
            and [each.is_main for each in self.writes] == [True]
            and not (beyond or runs_code or self.needs_rows or step.looks_back or step.assigns)
        )

    @cached_property
    def marked(self) -> Marked:
        return marked(self.step.text, self._vendor, self._style)

    @cached_property
    def _parsed(self) -> tuple[Statement | None, list[list[Key]]]:
        shape, slots = self.marked.shape()
        return parse(shape, self._vendor), slots

    @property
    def statement(self) -> Statement | None:
        return self._parsed[0]

    @property
    def slots(self) -> list[list[Key]]:
        return self._parsed[1]

    @cached_property
    def condition(self) -> Marked | None:
        """Its WHERE, if running that once more has no effect and picks the same rows."""
        where = self.marked.condition(self._vendor)
        code = code_of(where.text, self._vendor)
        calls, maybe_calls = calls_in(code, self._vendor)
        unsteady = calls or maybe_calls & self.step.calls or ":=" in code
        return None if unsteady or CLOCK.search(where.text) else where

    def is_about(self, tables: Collection[str]) -> bool:
        """Whether it writes or defines these tables alone."""
        if not tables or self.step.calls - {*tables}:
            return False
        if self.definition:
            return bool(self.definition.names and self.definition.names - _DROP <= {*tables})
        spreads = self.writing.tables or self.writing.triggered
        return bool(self.writes) and not spreads and all(w.table in tables for w in self.writes)

    def about(self, db: RawConnection, names: Collection[str]) -> Mapping[str, Facts]:
        if self.step.looks_back and self._vendor == "mysql":  # A look-up would change its answer.
            return {name: self._catalog.known(name) for name in names}
        return self._catalog.about(db, names)

    def facts(self, db: RawConnection, name: str) -> Facts:
        return self.about(db, [name])[name]

    def reach(self, db: RawConnection) -> Reach:
        return Reach(lambda names: self.about(db, names), self._tracker.described)

    def reading(self, db: RawConnection) -> Reading:
        if self._reading is None:
            statement, step = self.statement, self.step
            names = {read.table for read in statement.reads} if statement else set()
            found = self.reach(db).reading(names, step.calls)
            if statement is None and not (self._runs_a_routine(db) and "(SELECT" not in step.code):
                found.opaque = step.verb
            bare = statement.unqualified & names if statement else ()
            found.ambiguous = in_several_schemas(self.about(db, bare), bare)
            found.personal |= bool(PERSONAL[db.vendor].search(step.code))
            found.unshareable |= bool(UNSHAREABLE.search(step.code))
            found.is_timed |= bool(CLOCK.search(step.text))
            self._reading = found
        return self._reading

    def _plan_writes(self, db: RawConnection) -> None:
        step, statement = self.step, None
        if self.definition:
            verb = Verb.INSERT  # So that it reaches no table that refers to this one.
            if step.verb == "TRUNCATE" and "cascade" in (self.definition.names or ()):
                verb |= Verb.TRUNCATE_CASCADE
            known = self.about(db, self.definition.names or ())
            tables = [name for name, each in known.items() if each.exists and not each.views]
            self.writing = self.reach(db).writing([Write(n, verb) for n in tables], step.calls)
            if step.verb != "TRUNCATE":  # No trigger fires.
                self.writing.opaque = self.reach(db).writing((), step.calls).opaque
            return
        if step.effect is Effect.WRITE and (statement := self.statement):
            self.writes = list(statement.writes)
        self.writing = self.reach(db).writing(self.writes, step.calls)
        for write in self.writes:
            if table := self._tracker.tracked.get(write.table):
                facts, triggered = (
                    self.facts(db, write.table),
                    write.table in self.writing.triggered,
                )
                self.table_writes.append(TableWrite(table, write, facts, triggered=triggered))
                self.is_migration |= bool(facts.columns and table.columns.keys() - facts.columns)
        if step.effect is Effect.WRITE and not (statement or self._runs_a_routine(db)):
            self.writing.opaque = f"a {step.verb} statement"

    def _runs_a_routine(self, db: RawConnection) -> bool:
        """Whether it is a CALL or an EXECUTE of one that the catalog or the user knows."""
        known = self.about(db, self.step.calls if self.step.verb in ("CALL", "EXECUTE") else ())
        return bool(known) and all(
            f.routines or n in self._tracker.described for n, f in known.items()
        )

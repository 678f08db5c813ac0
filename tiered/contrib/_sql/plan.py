"""All that follows from a statement's text and the catalog, worked out once for each text."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from tiered._integration import Target
from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.schema.catalog import Catalog, Facts, in_several_schemas
from tiered.contrib._sql.schema.reach import Reach, Reading, Writing
from tiered.contrib._sql.table_write import TableWrite
from tiered.contrib._sql.tags import ANY_CODE, SCHEMA, as_targets, table_tag
from tiered.contrib._sql.text.definitions import Definition, definition_of
from tiered.contrib._sql.text.parameters import Key, Marked, marked
from tiered.contrib._sql.text.parsing import parse
from tiered.contrib._sql.text.statement import Statement, Verb, Write
from tiered.contrib._sql.text.steps import WRITES, Effect, Step
from tiered.contrib._sql.text.words import CLOCK, calls_in, code_of, traits_of
from tiered.contrib._sql.tracker import Tracker

_DROP = {"drop", "truncate", "temporary", "table", "if", "exists"}
# PostgreSQL can fill a new table with the rows that a write returns.
_FROM_A_WRITE = re.compile(rf"\bTABLE\b.*\bAS[\s(]+(?:WITH\b.*{WRITES}|EXECUTE\b)", re.I | re.S)
_MIGRATIONS = re.compile(r"\b(?:django_migrations|alembic_version)\b")


class Plan:
    """All connections share a plan, so a method that may ask the catalog takes a connection."""

    def __init__(
        self, tracker: Tracker, catalog: Catalog, step: Step, db: RawConnection, style: str | None
    ) -> None:
        self.step = step = step._replace(calls=step.calls | tracker.hidden_calls(catalog, db, step))
        self.tracker = tracker
        self._catalog, self._vendor, self._style = catalog, db.vendor, style
        self._reading: Reading | None = None
        defines, tracked = step.effect is Effect.DEFINE, tracker.tracked
        self.definition = definition_of(step.code, step.verb, db.vendor) if defines else None
        self.writes: Sequence[Write] = []
        self.writing = writing = self._writing(db) if tracked or step.calls else Writing()
        self.may_write = (
            defines or step.effect is Effect.WRITE or any((writing.opaque, writing.tables))
        )
        sets = writing.sets or step.assigns or "set_config" in step.calls
        self.may_change_the_session = defines or sets or bool(writing.opaque)
        self.has_a_count = step.is_alone and any(each.is_main for each in self.writes)
        # The writes whose rows it tells, and with their causes the tables in which any may change.
        self.table_writes: list[TableWrite] = []
        self.wide = {name: cause for name, cause in writing.tables.items() if name in tracked}
        tracker.is_migrating |= defines or bool(_MIGRATIONS.search(step.code))
        for write in (each for each in self.writes if each.table in tracked):
            table, facts = tracked[write.table], self.facts(db, write.table)
            tracker.is_migrating |= bool(facts.columns and table.columns.keys() - facts.columns)
            if step.is_alone:
                triggered = write.table in writing.triggered
                self.table_writes.append(TableWrite(table, write, facts, triggered=triggered))
            else:
                self.wide[write.table] = "it is one of several statements in a script"
        # For the loads that read through a view or a routine, and for other nodes' catalogs.
        self.schema_targets: list[Target] = []
        if self.definition:
            self._plan_definition(self.definition)
        written = [*(each.table for each in self.table_writes), *(tracked[n] for n in self.wide)]
        self.needs_rows = any(each.needs_rows for each in written)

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
        """The WHERE, if running that once more has no effect and picks the same rows."""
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
            names = self.definition.names
            return bool(names and names - _DROP <= {*tables} and not self.writing.opaque)
        spreads = self.writing.tables or self.writing.triggered
        return bool(self.writes) and not spreads and all(w.table in tables for w in self.writes)

    def about(self, db: RawConnection, names: Collection[str]) -> Mapping[str, Facts]:
        if self.step.looks_back and self._vendor == "mysql":  # A look-up would change its answer.
            return {name: self._catalog.known(name) for name in names}
        return self._catalog.about(db, names)

    def facts(self, db: RawConnection, name: str) -> Facts:
        return self.about(db, [name])[name]

    def reach(self, db: RawConnection) -> Reach:
        return Reach(lambda names: self.about(db, names), self.tracker.described)

    def reading(self, db: RawConnection) -> Reading:
        if self._reading is None:
            statement, step = self.statement, self.step
            names = {read.table for read in statement.reads} if statement else set()
            found = self.reach(db).reading(names, step.calls)
            if statement is None and not (self._runs_a_routine(db) and "(SELECT" not in step.code):
                found.opaque = step.verb
            named = {each for each in statement.names if each[1] in names} if statement else set()
            named -= set() if db.vendor == "sqlite" else self.tracker.declared
            # The search path finds a routine too, and each schema's own reads that schema's tables.
            named |= {("", table) for table in found.tables if step.calls & found.definitions}
            found.ambiguous = in_several_schemas(self.about(db, {t for _, t in named}), named)
            for schema, table in named if db.vendor == "sqlite" else ():
                if schema not in ("", "main", "temp"):  # Each connection attaches its own file.
                    found.ambiguous[schema, table] = {"main", schema}
            found.traits |= traits_of(step.text, step.code, db.vendor)
            self._reading = found
        return self._reading

    def _writing(self, db: RawConnection) -> Writing:
        step, reach = self.step, self.reach(db)
        if self.definition:
            verb = Verb.INSERT  # So that it reaches no table that refers to this one.
            if step.verb == "TRUNCATE" and "cascade" in (self.definition.names or ()):
                verb |= Verb.TRUNCATE_CASCADE
            known = self.about(db, self.definition.names or ())
            tables = [name for name, each in known.items() if each.exists and not each.views]
            found = reach.writing([Write(name, verb) for name in tables], step.calls)
            if step.verb != "TRUNCATE":  # No trigger fires.
                found.opaque = reach.writing((), step.calls).opaque
            if step.verb == "CREATE" and _FROM_A_WRITE.search(step.code):
                found.opaque = "a CREATE statement"
            return found
        if step.effect is Effect.WRITE and self.statement:
            self.writes = list(self.statement.writes)
        found = reach.writing(self.writes, step.calls)
        if step.effect is Effect.WRITE and not (self.statement or self._runs_a_routine(db)):
            found.opaque = f"a {step.verb} statement"
        return found

    def _plan_definition(self, definition: Definition) -> None:
        verb, tracked = self.step.verb, self.tracker.tracked
        names = tracked if definition.names is None else definition.names
        self.wide |= {n: f"{verb} may change any of its rows" for n in names if n in tracked}
        tags = [*map(table_tag, definition.names or ())] if definition.of_code else []
        tags += [ANY_CODE] if definition.of_code and verb != "REFRESH" else []
        tags += [] if definition.temporary or verb in ("TRUNCATE", "REFRESH") else [SCHEMA]
        self.schema_targets = as_targets(tags)

    def _runs_a_routine(self, db: RawConnection) -> bool:
        """Whether it is a CALL or an EXECUTE of one that the catalog or the user knows."""
        known = self.about(db, self.step.calls if self.step.verb in ("CALL", "EXECUTE") else ())
        return bool(known) and all(
            f.routines or n in self.tracker.described for n, f in known.items()
        )

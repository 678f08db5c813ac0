"""The tables that a statement reads and writes without naming them.

Views, foreign keys and partitions are followed through the catalog, and so is code that the parser
understands. Any other code makes the statement *opaque*.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tiered.contrib._sql.schema.catalog import Ambiguous, Body, Facts
from tiered.contrib._sql.text.statement import Verb, Write

About = Callable[[Collection[str]], Mapping[str, Facts]]
# PostgreSQL's own functions that run a query which they are given.
_RUN_QUERIES = {"query_to_xml", "table_to_xml", "cursor_to_xml", "ts_stat", "ts_rewrite"}
_SYSTEM = re.compile(r"pg_|sqlite_|dual$")
# The traits that a table gives to the queries that read it.
_IMPLIED = {"secured": "personal", "temporary": "unshareable"}
CASCADE = "the database's own ON DELETE action changes its rows"


@dataclass
class Reading:
    # Beyond those that the statement names.
    tables: set[str] = field(default_factory=set)
    # The views and routines that it goes through.
    definitions: set[str] = field(default_factory=set)
    # The names that the catalog does not know.
    missing: set[str] = field(default_factory=set)
    ambiguous: Ambiguous = field(default_factory=dict)
    # The name of the code that is not understood.
    opaque: str = ""
    # As `traits_of` gives them. "timed" also stands for any function that is not known as steady.
    traits: set[str] = field(default_factory=set)


@dataclass
class Writing:
    # The tables whose rows may change beyond what the statement says, with the cause.
    tables: dict[str, str] = field(default_factory=dict)
    # The tables that are written, and whose triggers may change any column of those rows.
    triggered: set[str] = field(default_factory=set)
    opaque: str = ""
    # Some of its code runs only at the commit.
    deferred: bool = False
    # A routine that it calls may change the session's settings.
    sets: bool = False


class _Reached(NamedTuple):
    table: str
    verb: Verb
    assigned: frozenset[str] | None = None
    # Empty for the statement's own writes.
    cause: str = ""
    # Towards partitions or towards their parents, but not both: that would lead to siblings.
    up: bool = True
    down: bool = True


class Reach:
    def __init__(self, about: About, described: Mapping[str, Body]) -> None:
        """`described`: what the user says of a view, a routine or a table's triggers."""
        self._about = about
        self._described = described

    def reading(self, tables: Collection[str], calls: Collection[str]) -> Reading:
        found = Reading()
        names, called, seen = set(tables), set(calls), set[str]()
        while names or called:
            seen |= names | {f"{call}()" for call in called}
            known = self._about(names | called)
            bodies = [(name, b) for name in names for b in self._behind(name, known[name], found)]
            for call in called:
                facts = known[call]
                if routines := self._routines(call, facts) or [None] * (call in _RUN_QUERIES):
                    found.definitions.add(call)
                    found.traits |= (
                        set() if call in self._described else facts.traits & {"personal"}
                    )
                    bodies += [(call, body) for body in routines]
                else:
                    found.traits.add("timed")
            names, called = set(), set()
            for name, body in bodies:
                if body is None:
                    found.opaque = name
                else:
                    found.traits |= body.traits
                    found.tables |= body.reads
                    names |= body.reads - seen
                    called |= {call for call in body.calls if f"{call}()" not in seen}
        return found

    def _behind(self, name: str, facts: Facts, found: Reading) -> list[Body | None]:
        found.traits |= {_IMPLIED[each] for each in facts.traits if each in _IMPLIED}
        if facts.views or "materialized" in facts.traits:
            found.definitions.add(name)
        if name in self._described:
            return [self._described[name], *facts.policies]
        if not (facts.exists or _SYSTEM.match(name)):
            found.missing.add(name)
        return [*facts.views, *facts.policies, Body(frozenset(facts.parents))]

    def writing(self, writes: Iterable[Write], calls: Collection[str]) -> Writing:
        found = Writing()
        waiting = [_Reached(w.table, w.verb, _columns(w)) for w in writes]
        waiting += self._run_by(self._called(calls, found), found)
        seen = set(waiting)
        while waiting:
            known = self._about({each.table for each in waiting})
            reached = {
                other for each in waiting for other in self._follow(each, known[each.table], found)
            }
            waiting = list(reached - seen)
            seen |= reached
        # A cause other than a cascade wins, since only a cascade's rows can be looked up.
        for each in sorted(seen, key=lambda each: each.cause != CASCADE):
            if each.cause:
                found.tables[each.table] = each.cause
        return found

    def _follow(self, write: _Reached, facts: Facts, found: Writing) -> Iterator[_Reached]:
        table, verb, assigned, cause, up, down = write
        updated = set(facts.columns if assigned is None else assigned) | facts.computed
        rekeys = Verb.UPDATE in verb and any(not key.isdisjoint(updated) for key in facts.unique)
        if "replaces" in facts.traits and (Verb.INSERT in verb or rekeys):
            yield _Reached(table, Verb.DELETE, None, "its ON CONFLICT REPLACE may delete any row")
        for key in facts.referrers:
            child, columns = key.child.lower(), frozenset(key.columns)
            if Verb.TRUNCATE_CASCADE in verb:
                yield _Reached(child, verb, None, f"{table} is truncated with CASCADE")
            elif key.on_delete and Verb.DELETE in verb:
                action = Verb.DELETE if key.on_delete == "CASCADE" else Verb.UPDATE
                yield _Reached(child, action, columns, cause or CASCADE)
            moves = rekeys if key.referred == [""] else not updated.isdisjoint(key.referred)
            if key.on_update and Verb.UPDATE in verb and moves:
                yield _Reached(child, Verb.UPDATE, columns, "a foreign key's ON UPDATE changes it")
        for parent in facts.parents if up else ():
            yield _Reached(parent, verb, assigned, f"its part {table} is written", down=False)
        for child in facts.children if down else ():
            yield _Reached(child, Verb.ANY, assigned, f"its parent {table} is written", up=False)
        bodies = [body for event, body in facts.triggers if event in verb]
        if bodies:
            found.triggered.add(table)
        if table in self._described:
            bodies = [self._described[table]]
        elif not facts.exists and not _SYSTEM.match(table):
            found.opaque = table
        else:
            found.deferred |= bool(bodies) and "deferred" in facts.traits
            for view in facts.views:
                found.opaque = found.opaque if view else table
                for name in view.reads if view else ():
                    yield _Reached(name, verb, None, f"it may be written through the view {table}")
        yield from self._run_by([(table, body) for body in bodies], found)

    def _routines(self, name: str, facts: Facts) -> list[Body | None]:
        # A description of a table is about its triggers.
        described = name in self._described and (facts.routines or not facts.exists)
        return [self._described[name]] if described else facts.routines

    def _called(self, calls: Collection[str], found: Writing) -> list[tuple[str, Body | None]]:
        bodies: list[tuple[str, Body | None]] = []
        for name, facts in self._about(calls).items():
            found.sets |= "sets" in facts.traits
            if "volatile" in facts.traits or name in self._described:
                bodies += [(name, body) for body in self._routines(name, facts)]
        return bodies

    def _run_by(self, bodies: list[tuple[str, Body | None]], found: Writing) -> Iterator[_Reached]:
        called: set[str] = set()
        for name, body in bodies:
            if body is None:
                found.opaque = name
                continue
            for write in body.writes:
                cause = f"the code of {name} writes to it"
                yield _Reached(write.table, write.verb, _columns(write), cause)
            bodies += self._called(body.calls - called, found)
            called |= body.calls


def _columns(write: Write) -> frozenset[str] | None:
    return None if write.assigned is None else frozenset(write.assigned)

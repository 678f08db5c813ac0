"""What the parser finds in one statement."""

from collections.abc import Mapping, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

# Stands for a value that only the database knows.
COMPUTED: Any = object()


class Verb(Flag):
    INSERT = auto()
    UPDATE = auto()
    DELETE = auto()
    # It also empties the tables that refer to this one, whatever their keys say.
    TRUNCATE_CASCADE = auto()
    ANY = INSERT | UPDATE | DELETE


class Slot(NamedTuple):
    """A parameter, or a run of them. `spread`: its value is an array of values."""

    number: int
    spread: bool = False
    # The types that it is cast to, innermost first: int, str, or None for any other.
    casts: tuple[type | None, ...] = ()


# A constant, a `Slot` or `COMPUTED`.
Term = Any
# For some columns, the terms of which a row must hold one.
Pins = Mapping[str, Sequence[Term]]
_NONE: Mapping[str, Any] = {}


class Read(NamedTuple):
    """One mention of a table. Its sets of columns may also hold those of other tables."""

    table: str
    pins: Pins = _NONE
    # None: all.
    columns: frozenset[str] | None = None
    # Those that decide which rows come back, and in what order.
    filters: frozenset[str] = frozenset()
    # The columns' positions in the result, if a row that is not in it can go with no effect on it.
    # The name "*" stands for all of them, in a result that has no others.
    outputs: Mapping[str, int] = _NONE
    # The names that follow its alias. One that is no column is a function of the whole row.
    qualified: frozenset[str] = frozenset()


class Conflict(NamedTuple):
    """What an insert does to the rows in its way."""

    # The columns of the key that it names. With none, it may be any unique key.
    key: tuple[str, ...] = ()
    # The assigned columns that take the value of the row that was to be inserted.
    kept: frozenset[str] = frozenset()


class Write(NamedTuple):
    table: str
    verb: Verb
    # The table as the statement spells it, and its alias.
    sql: str = ""
    alias: str = ""
    # What an update gives each column. None: anything to any.
    assigned: Mapping[str, Term] | None = None
    pins: Pins = _NONE
    # The terms of each inserted row.
    rows: Sequence[Mapping[str, Term]] | None = None
    conflict: Conflict | None = None
    # The cursor's count and rows are this write's.
    is_main: bool = False
    # The positions of the columns in its RETURNING.
    outputs: Mapping[str, int] = _NONE
    # Its WHERE picks the same rows in a SELECT, and whether that reads other rows.
    selectable: bool = False
    reads_others: bool = False


class Statement(NamedTuple):
    reads: Sequence[Read] = ()
    writes: Sequence[Write] = ()
    # The name, the value and whether it is local, for each of PostgreSQL's `set_config`.
    settings: Sequence[Sequence[Term]] = ()
    # The schema, or "", and the table of each that it names.
    names: frozenset[tuple[str, str]] = frozenset()

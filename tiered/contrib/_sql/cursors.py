"""One call of a driver's cursor, whose rows tiered can look at and still leave to the caller."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from tiered.contrib._sql.raw_connection import as_tuple


class Replay:
    """Stands in for a cursor, and gives the rows that were taken from it before any others."""

    def __init__(self, cursor: Any, rows: Sequence[Any], *, complete: bool) -> None:
        self.real = cursor
        self._rows = iter(rows)
        self._complete = complete
        # MySQL's drivers give tuples, and Django fetches until it gets an empty one.
        self._kind = tuple if isinstance(rows, tuple) else list

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("execute", "callproc", "nextset", "scroll")):
            self._rows, self._complete = iter(()), False
        return getattr(self.real, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __next__(self) -> Any:
        return next(iter(self))

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> Sequence[Any]:
        size = size or self.real.arraysize
        rows = list(itertools.islice(self._rows, size))
        if len(rows) < size and not self._complete:
            rows += self.real.fetchmany(size - len(rows))
        return self._kind(rows)

    def fetchall(self) -> Sequence[Any]:
        return self._kind([*self._rows, *(() if self._complete else self.real.fetchall())])


class Call:
    """`runs` holds the parameters of each time that it runs, or is None if the driver gets none."""

    __slots__ = ("_has_all", "_rows", "cursor", "is_plain", "runs", "scope", "sql")

    def __init__(
        self, cursor: Any, sql: str, runs: Sequence[Any] | None, scope: str = "", plain: bool = True
    ) -> None:
        # The caller goes on with this one, which may become a `Replay`.
        self.cursor = cursor
        self.sql = sql
        self.runs = runs
        # The tenant's schema, where the ORM chooses one.
        self.scope = scope
        # When it returns, the statement is over and its rows are at the client.
        self.is_plain = plain
        self._rows: list[Any] = []
        self._has_all = False

    @property
    def is_many(self) -> bool:
        return len(self.runs or ()) > 1

    def count(self, vendor: str, *, may_fetch: bool = True) -> int | None:
        """How many rows the statement has changed. None if the driver does not tell."""
        if vendor == "sqlite" and self.cursor.description:
            if not (may_fetch or self._has_all):
                return None
            self.rows()  # SQLite counts a RETURNING's rows as they are fetched.
        count = self.cursor.rowcount
        # After an `executemany`, some drivers count only its last run.
        return count if count >= self.is_many and self.is_plain else None

    def rows(self, most: int | None = None) -> list[tuple[Any, ...]] | None:
        """The statement's result. None if it has none, or over `most` rows."""
        if self.is_many or not (self.is_plain and self.cursor.description):
            return None
        if not self._has_all:
            real = self.cursor.real if self._rows else self.cursor
            wanted = None if most is None else most + 1 - len(self._rows)
            more = real.fetchall() if wanted is None else real.fetchmany(max(wanted, 1))
            self._rows += more
            self._has_all = wanted is None or len(more) < wanted
            self.cursor = Replay(real, type(more)(self._rows), complete=self._has_all)
        fits = most is None or len(self._rows) <= most
        return list(map(as_tuple, self._rows)) if self._has_all and fits else None

    def positions(self, outputs: Any, names: Sequence[str]) -> list[int] | None:
        """The indexes of these columns in its rows. `outputs` is a `Read`'s or a `Write`'s."""
        if "*" in outputs and self.cursor.description:
            outputs = {each[0].lower(): at for at, each in enumerate(self.cursor.description)}
        return [outputs[name] for name in names] if all(n in outputs for n in names) else None


def text_of(sql: Any, cursor: Any) -> str:
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    return sql.as_string(cursor) if hasattr(sql, "as_string") else str(sql)


# The interceptors, by the id of their driver's connection.
_INTERCEPTORS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def follow_copies(connection: Any, interceptor: Any) -> None:
    """Have psycopg's cursors report COPY and `stream`, which no ORM's `execute` ever sees."""
    base = getattr(connection, "cursor_factory", False)
    if base is None:  # psycopg2's default.
        with connection.cursor() as cursor:
            base = type(cursor)
    if isinstance(base, type) and not hasattr(base, "__aenter__"):
        _INTERCEPTORS[id(connection)] = interceptor
        connection.cursor_factory = base if hasattr(base, "is_followed") else _following(base)


@functools.cache
def _following(base: Any) -> type:
    def around(cursor: Any, sql: Any, runs: Any = None) -> Any:
        if (interceptor := _INTERCEPTORS.get(id(cursor.connection))) is None:
            return contextlib.nullcontext()
        return interceptor.follow(Call(cursor, text_of(sql, cursor), runs, plain=False))

    @contextlib.contextmanager
    def copy(self: Any, statement: Any, params: Any = None, **options: Any) -> Iterator[Any]:
        runs = None if params is None else [params]
        with around(self, statement, runs), base.copy(self, statement, params, **options) as made:
            yield made

    def stream(self: Any, query: Any, params: Any = None, **options: Any) -> Iterator[Any]:
        with around(self, query, None if params is None else [params]):
            yield from base.stream(self, query, params, **options)

    def copy_expert(self: Any, sql: Any, *rest: Any, **options: Any) -> Any:
        with around(self, sql):
            return base.copy_expert(self, sql, *rest, **options)

    def copy_from(self: Any, file: Any, table: str, *rest: Any, **options: Any) -> Any:
        with around(self, f'COPY "{table}" FROM STDIN'):
            return base.copy_from(self, file, table, *rest, **options)

    def copy_to(self: Any, file: Any, table: str, *rest: Any, **options: Any) -> Any:
        with around(self, f'COPY "{table}" TO STDOUT'):
            return base.copy_to(self, file, table, *rest, **options)

    methods = (copy, stream, copy_expert, copy_from, copy_to)
    members = {each.__name__: each for each in methods if hasattr(base, each.__name__)}
    return type(base.__name__, (base,), {**members, "is_followed": True, "__slots__": ()})

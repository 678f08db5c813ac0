"""One connection, as the shared code needs it from either ORM."""

import contextlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from tiered.contrib._sql.text.parameters import MARK


class RawConnection(ABC):
    # "postgresql", "mysql", "sqlite" or another.
    vendor: str
    # The driver's paramstyle.
    style: str
    # Of the last query's result.
    description: Any = None
    # How many it has run.
    queries = 0
    # The application's statement under way is in no transaction.
    is_autocommit = False
    # The temporary tables that the application has made on it.
    temporary: frozenset[str] = frozenset()

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        """Run SQL with a `MARK` for each value, unseen by the ORM."""
        if values and self.style.endswith("format"):
            sql = sql.replace("%", "%%").replace(MARK, "%s")
        elif values and self.style == "qmark":
            sql = sql.replace(MARK, "?")
        elif values:
            sign, numbers = "$" if self.style == "numeric_dollar" else ":", itertools.count(1)
            sql = re.sub(MARK, lambda _: f"{sign}{next(numbers)}", sql)
        self.queries += 1
        return self._run(sql, tuple(values))

    def quote(self, name: str) -> str:
        mark = "`" if self.vendor == "mysql" else '"'
        return mark + name.replace(mark, mark * 2) + mark

    def qualified(self, schema: str | None, name: str) -> str:
        return f"{self.quote(schema)}.{self.quote(name)}" if schema else self.quote(name)

    def literal(self, text: str) -> str:
        """For DDL, which takes no parameters."""
        if self.vendor == "mysql" and not re.fullmatch(r"[\w .:-]*", text, re.ASCII):
            return f"_utf8mb4 X'{text.encode().hex()}'"  # A backslash means what its mode says.
        escapes = self.vendor == "postgresql" and "\\" in text
        quoted = "'" + text.replace("'", "''") + "'"
        return "E" + quoted.replace("\\", "\\\\") if escapes else quoted

    def pairs(self, row: str, columns: Sequence[str], value: str = "{0}") -> str:
        """The arguments that make a JSON object of a row's columns."""
        return ", ".join(
            f"{self.literal(name)}, {value.format(f'{row}.{self.quote(name)}')}" for name in columns
        )

    @abstractmethod
    def cursor(self) -> Any:
        """A new one of the driver's."""

    def _run(self, sql: str, values: tuple[Any, ...]) -> list[Any]:
        with contextlib.closing(self.cursor()) as cursor:
            # Drivers differ on what a percent sign means beside an empty tuple.
            cursor.execute(sql, values) if values else cursor.execute(sql)
            self.description = cursor.description
            return list(map(as_tuple, cursor.fetchall())) if self.description else []


class SideConnection(RawConnection):
    """A connection beside the application's, in autocommit mode."""

    @abstractmethod
    def close(self) -> None: ...

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """SQLite gets none: it refuses a read transaction that turns into a write."""
        if self.vendor == "sqlite":
            yield
            return
        # Under a stricter level, relays would fail each other and the application's writes.
        level = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        for statement in (level, "BEGIN") if self.vendor == "mysql" else ("BEGIN", level):
            self.query(statement)
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):
                self.query("ROLLBACK")
            raise
        self.query("COMMIT")


def as_tuple(row: Any) -> tuple[Any, ...]:
    return tuple(row.values() if isinstance(row, dict) else row)


def is_mariadb(db: RawConnection) -> bool:
    return db.vendor == "mysql" and "MariaDB" in db.query("SELECT version()")[0][0]


def mysql_code(error: Exception) -> int:
    return error.args[0] if error.args and type(error.args[0]) is int else 0


def marks(count: int) -> str:
    return ", ".join([MARK] * count)

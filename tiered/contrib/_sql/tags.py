"""The tags by which a write invalidates the values that read what it changed.

A tag names some rows and some columns. A write sends every tag that describes it, and a load
depends on the narrowest that cover what it read.

    Rows                        Columns
    sql:item        any         (nothing)   any
    sql:item:id=7   one         /price      this one
    sql:item:*      not known   /*          all, as in a delete or a `save()`

    sql:item/+             a row was inserted
    sql:item:sku=pot/+     a row got this value in an indexed column
    sql:item:sku/?         a row got a value that is not known
    sql:item/?             a row got such values in any columns
    sql:item:a=1:b=2       a row that had or has these values in a rule's columns was written
    sql:item/!             a row was written whose values in a rule's columns are not known

Version 0.2 sends and reads only the tags without a slash.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tiered._integration import Kind, Target
from tiered._keys.text import key_text
from tiered.contrib._sql.schema.columns import Column

# Of one statement. Redis remembers only so many tags, and forgetting one costs unrelated entries.
MOST_TAGS = 1000
# A load with more rows times columns depends on whole rows.
_MOST_CELLS = 64
# A view or a routine was defined, which code that is not understood may use.
ANY_CODE = "sql:/code"
# The schema has changed, so every node asks the catalog again.
SCHEMA = "sql:/schema"
# Begins the tag of a namespace's values, which a loader that chooses its own tenant invalidates.
CHOICE = "sql:/choice:"
_TAG = Kind.TAG


def as_targets(tags: Iterable[str]) -> list[Target]:
    return [(_TAG, "", tag) for tag in tags]


def table_tag(name: str) -> str:
    return key_text(f"sql:{name}")


def row_tag(columns: Sequence[Column], values: Sequence[Any]) -> str:
    """Raises TypeError or ValueError if a value has no spelling."""
    if len(columns) == 1:
        return key_text(f"sql:{columns[0].table}:{columns[0].name}={columns[0].spelling(*values)}")
    pairs = [f"{c.name}={c.spelling(v)}" for c, v in zip(columns, values, strict=True)]
    return key_text(f"sql:{columns[0].table}:{':'.join(sorted(pairs))}")


class TableTags:
    def __init__(self, name: str, primary: Sequence[Column], columns: Mapping[str, Column]) -> None:
        self.primary = primary
        self._columns = columns
        self.any = table_tag(name)
        self.unknown = key_text(f"sql:{name}:*")
        self.unruled = f"{self.any}/!"
        self.any_values = f"{self.any}/?"
        # Together, they invalidate every value that has read the table.
        self.wide = [self.any, f"{self.any}/*", self.unknown, f"{self.unknown}/*", self.unruled]

    def narrowing(self, indexed: Iterable[str]) -> list[str]:
        """The indexed columns that a load may narrow by, on a node that may know more of them."""
        key, known = [column.name for column in self.primary], self._columns
        return [n for n in indexed if n and [n] != key and (n not in known or known[n].kind)]

    def of_rows(
        self, keys: Collection[Sequence[Any]], columns: Collection[str] | None
    ) -> list[str] | None:
        """The tags of a load that read these rows. None if the keys have no spelling."""
        if (rows := self.row_tags(keys)) is None:
            return None
        whole = columns is None or len(rows) * len(columns) > _MOST_CELLS
        parts = [""] if whole else ["/*", *_parts(columns or ())]
        return [row + part for row in (self.unknown, *rows) for part in parts]

    def of_columns(self, columns: Iterable[str], *, whole_rows: bool = True) -> list[str]:
        """The tags of a load that any row's change in these columns may affect."""
        parts = _parts(columns)
        return [self.any + part for part in (["/*", *parts] if whole_rows else parts)]

    def of_new_rows(self, name: str = "", values: Iterable[Any] = ()) -> list[str]:
        """The tags of a load that any new row may affect, or only one with such a value.

        Empty if the values have no tags.
        """
        if not name:
            return [f"{self.any}/+", f"{self.unknown}/*"]
        found = self.value_tags(name, values)
        others = [self.any_value(name), self.any_values, f"{self.unknown}/*"]
        return [] if found is None else found + others

    def row_tags(self, keys: Collection[Sequence[Any]] | None) -> list[str] | None:
        if keys is None or len(keys) > MOST_TAGS or not self.primary:
            return None
        try:
            return [row_tag(self.primary, key) for key in keys]
        except (TypeError, ValueError):
            return None

    def value_tags(self, name: str, values: Iterable[Any]) -> list[str] | None:
        if name not in self._columns:
            return None
        column = [self._columns[name]]
        try:
            tags = {f"{row_tag(column, [each])}/+": None for each in values if each is not None}
        except (TypeError, ValueError):
            return None
        return list(tags) if len(tags) <= MOST_TAGS else None

    def any_value(self, name: str) -> str:
        return f"{self.any}:{key_text(name)}/?"


class Change:
    """The tags that one kind of write to a table sends."""

    def __init__(
        self,
        table: TableTags,
        columns: Iterable[str] | None = None,
        *,
        inserts: bool = False,
        alters: bool = True,
    ) -> None:
        """`columns`: None for all. `alters`: it changes or deletes rows that were there."""
        self._table = table
        self._parts = ["/*"] if columns is None else _parts(columns)
        self._always = [table.any, f"{table.any}/+"] if inserts else [table.any]
        self._always += [table.any + part for part in self._parts if alters]
        # No load can have asked for a new row by a key that has no spelling.
        self._names_rows = alters or (table.primary and all(each.kind for each in table.primary))

    def tags(
        self, keys: Collection[Sequence[Any]] | None, values: Mapping[str, Iterable[Any]]
    ) -> list[str]:
        """The tags for rows with these primary keys, which got these indexed values."""
        table, tags = self._table, self._always.copy()
        rows = (table.row_tags(keys) or [table.unknown]) if self._names_rows else []
        parts = self._parts if len(rows) * len(self._parts) <= MOST_TAGS else ["/*"]
        tags += rows + [row + part for row in rows for part in parts]
        if rows != [table.unknown] or parts != ["/*"]:  # That tag would cover the values too.
            for name, some in values.items():
                found = table.value_tags(name, some)
                tags += [table.any_value(name)] if found is None else found
        return tags


def _parts(columns: Iterable[str]) -> list[str]:
    return [f"/{key_text(column)}" for column in columns]

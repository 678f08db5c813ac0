"""A trigger's row in the outbox: version 2, which relays of 0.1.0 leave alone.

Its `prefix` is an *address*, the cache's prefix and the table's name, so that only a relay with
rules for that table takes it. Its payload is JSON: a list of old and new rows, each an object of
some columns by their names in lower case, or `null` for any rows. `created` is 0, since no writer
is about to send it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from tiered._integration import Target
from tiered.contrib._sql.outbox import TRIGGERS_VERSION
from tiered.contrib._sql.schema.columns import Column
from tiered.contrib._sql.tables import Layout, Table

VERSION = TRIGGERS_VERSION
# A statement that changes more rows leaves one note for any rows.
MAX_ROWS = 1000
COLUMNS = "(id, version, prefix, payload, created, epoch, sent)"
ANY_ROWS = "null"
# The versions of a row that a trigger for each event notes.
SIDES = {"INSERT": ["NEW"], "UPDATE": ["OLD", "NEW"], "DELETE": ["OLD"]}

_DECODER = msgspec.json.Decoder(list[dict[str, Any]])


class TriggerTable(NamedTuple):
    """A table that is to have triggers."""

    prefix: str
    name: str
    schema: str | None
    # Those that its notes hold.
    columns: Sequence[str]

    @classmethod
    def of(cls, prefix: str, layout: Layout, ruled: Iterable[Column]) -> "TriggerTable":
        """Its notes hold the primary key and the rules' columns, if JSON can give their values."""
        own = [each for each in (*layout.primary, *ruled) if each.table == layout.name.lower()]
        return cls(prefix, layout.name, layout.schema, sorted({c.name for c in own if c.kind}))

    @property
    def address(self) -> str:
        return address_of(self.prefix, self.name)

    @property
    def stem(self) -> str:
        """What the names of its triggers begin with."""
        return f"tiered_{digest(self.address)}_"


def address_of(prefix: str, table: str) -> str:
    return f"{prefix} {table.lower()}"


def digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def targets_of(table: Table, payloads: Iterable[bytes]) -> list[Target]:
    try:
        rows = [row for payload in payloads for row in _DECODER.decode(payload)]
    except (msgspec.DecodeError, UnicodeDecodeError):
        return table.of_any_rows(
            f"its trigger reports a TRUNCATE, a cascade or over {MAX_ROWS:,} rows"
        )
    name = table.name.lower()
    return table.of_rows([{(name, column): value for column, value in row.items()} for row in rows])

"""SQLite's triggers fire once a row, and have no variables.

So they count the table's notes that no relay has claimed, and past the limit replace them by one
for any rows, with -1 for `sent`. While that waits they add none: a relay claims before it sends.
"""

from collections.abc import Iterator

from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.schema.catalog import Catalog
from tiered.contrib._sql.triggers import notes
from tiered.contrib._sql.triggers.notes import ANY_ROWS, COLUMNS, MAX_ROWS, VERSION, TriggerTable

_WAITING = "FROM {outbox} WHERE prefix = {address} AND epoch = ''"
_NOTE = f"INSERT INTO {{outbox}} {COLUMNS} SELECT hex(randomblob(16)), {VERSION}, {{address}},"
_TRIGGER = f"""{{event}} ON {{table}} WHEN NOT EXISTS (SELECT 1 {_WAITING} AND sent = -1) BEGIN
  {_NOTE}
    CAST(json_array({{rows}}) AS BLOB), 0, '', 0{{source}};
  {_NOTE} CAST('{ANY_ROWS}' AS BLOB), 0, '', -1
    WHERE (SELECT count(*) {_WAITING}) > {MAX_ROWS};
  DELETE {_WAITING} AND sent = (SELECT 0 {_WAITING} AND sent = -1);
END"""


def install(db: RawConnection, outbox: str, table: TriggerTable) -> Iterator[str]:
    made = set()
    for definition in _triggers(db, table):
        made.add(name := table.stem + notes.digest(definition))
        yield f"CREATE TRIGGER IF NOT EXISTS {name} {definition}"
    yield from _drop(db, table, made)


def remove(db: RawConnection, outbox: str, table: TriggerTable) -> Iterator[str]:
    return _drop(db, table, set())


def _triggers(db: RawConnection, table: TriggerTable) -> Iterator[str]:
    def trigger(event: str, sides: list[str], source: str = "") -> str:
        # JSON cannot hold a blob, which SQLite lets into any column.
        value = "CASE typeof({0}) WHEN 'blob' THEN json_array() ELSE {0} END"
        rows = ", ".join(f"json_object({db.pairs(s, table.columns, value)})" for s in sides)
        names = {"outbox": "tiered_outbox", "table": db.quote(table.name)}
        address = db.literal(table.address)
        return _TRIGGER.format(event=event, rows=rows, source=source, address=address, **names)

    for event, sides in notes.SIDES.items():
        yield trigger(f"AFTER {event}", sides)
    # A row that a REPLACE deletes fires nothing, so those in the way are noted beforehand.
    keys = sorted(map(sorted, Catalog().of(db, table.name.lower()).unique))
    same = " OR ".join(
        " AND ".join(f"r.{db.quote(each)} = NEW.{db.quote(each)}" for each in key)
        for key in keys
        if all(key)
    )
    if same:
        source = f" FROM {db.quote(table.name)} r WHERE {same}"
        yield trigger("BEFORE INSERT", ["r"], source)
        columns = sorted({db.quote(each) for key in keys for each in key if each})
        yield trigger(f"BEFORE UPDATE OF {', '.join(columns)}", ["r"], source)


def _drop(db: RawConnection, table: TriggerTable, kept: set[str]) -> Iterator[str]:
    mine = f"type = 'trigger' AND instr(name, '{table.stem}') = 1"
    for (name,) in db.query(f"SELECT name FROM sqlite_master WHERE {mine}"):
        if name not in kept:
            yield f"DROP TRIGGER IF EXISTS {name}"

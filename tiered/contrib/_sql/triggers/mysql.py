"""MySQL's triggers fire once a row, and not at all for a foreign key's action or a TRUNCATE.

So they count a statement's rows in variables of the session, the tables that an action starts from
get triggers too, and relays look for the new id that InnoDB gives a truncated table.
"""

import uuid
from collections.abc import Iterator, Sequence

from tiered.contrib._sql.raw_connection import RawConnection, is_mariadb, marks
from tiered.contrib._sql.text.parameters import MARK
from tiered.contrib._sql.triggers import notes
from tiered.contrib._sql.triggers.notes import ANY_ROWS, COLUMNS, MAX_ROWS, VERSION, TriggerTable

# The version of a row that stays: its payload is InnoDB's name for a table, and `sent` its last id.
_ID_ROW = 3
_ID = "CONVERT(CONCAT(@{stem}id, LPAD({number}, 4, '0')) USING ascii)"
# Written anew for each row, in case `SET timestamp` has made two transactions look like one.
_ANY = f"""INSERT INTO {{outbox}} {COLUMNS}
    VALUES (@{{stem}}any, {VERSION}, {{address}}, '{ANY_ROWS}', 0, '', 0)
    ON DUPLICATE KEY UPDATE epoch = '';"""
_WIDEN = f"""BEGIN
    SET @{{stem}}wide = @@timestamp, @{{stem}}any = CONVERT(HEX(RANDOM_BYTES(16)) USING ascii);
    {_ANY}
  END;"""
# Each step costs about as much as a row's own update, so a large statement's rows take only two.
_UNLESS_WIDE = f"IF @{{stem}}wide <=> @@timestamp THEN {_ANY}\nELSE"
# Error 1054: a column has been dropped. Notes are deleted one by one, as a range would lock gaps.
_ROWS = f"""{_UNLESS_WIDE} BEGIN
  DECLARE tiered_i INT DEFAULT 0;
  DECLARE EXIT HANDLER FOR 1054 {_WIDEN}
  IF NOT @{{stem}}at <=> @@timestamp THEN
    SET @{{stem}}at = @@timestamp, @{{stem}}n = 0, @{{stem}}id = HEX(RANDOM_BYTES(14));
  END IF;
  SET @{{stem}}n = @{{stem}}n + 1;
  IF @{{stem}}n <= {MAX_ROWS} THEN
    INSERT INTO {{outbox}} {COLUMNS} VALUES (
      {_ID.replace("{number}", "@{stem}n")}, {VERSION}, {{address}}, JSON_ARRAY({{rows}}), 0, '', 0
    );
  ELSE
    {_WIDEN}
    WHILE tiered_i < {MAX_ROWS} DO
      SET tiered_i = tiered_i + 1;
      DELETE FROM {{outbox}} WHERE id = {_ID.replace("{number}", "tiered_i")};
    END WHILE;
  END IF;
END; END IF"""
_ACTION = f"IF {{changed}} THEN\n{_UNLESS_WIDE} {_WIDEN} END IF;\nEND IF"
_PARENTS = f"""
SELECT k.referenced_table_schema, k.referenced_table_name, k.referenced_column_name,
  delete_rule, update_rule
FROM information_schema.referential_constraints JOIN information_schema.key_column_usage k
  USING (constraint_schema, constraint_name)
WHERE k.table_schema = {MARK} AND k.table_name = {MARK} ORDER BY 1, 2, 3"""
_IDLE = ("RESTRICT", "NO ACTION")


def install(db: RawConnection, outbox: str, table: TriggerTable) -> Iterator[str]:
    """A changed trigger has a new name, and is made before the old one goes."""
    made = set()
    for schema, name, event, body in _triggers(db, outbox, table):
        definition = f"AFTER {event} ON {db.qualified(schema, name)} FOR EACH ROW {body}"
        made.add(trigger := table.stem + notes.digest(definition))
        yield f"CREATE TRIGGER IF NOT EXISTS {db.qualified(schema, trigger)} {definition}"
    yield from _drop(db, table, made)
    name = f"CONCAT({_schema(db, table)}, '/', {db.literal(table.name)})"
    yield (
        f"INSERT IGNORE INTO {outbox} {COLUMNS} VALUES ({_id_row(db, table)}, {_ID_ROW}, "
        f"{db.literal(table.address)}, {name}, 0, '', 0)"
    )


def remove(db: RawConnection, outbox: str, table: TriggerTable) -> Iterator[str]:
    yield from _drop(db, table, set())
    yield f"DELETE FROM {outbox} WHERE id = {_id_row(db, table)}"


def note_truncations(db: RawConnection, outbox: str, addresses: Sequence[str]) -> None:
    """Needs the PROCESS privilege."""
    mine = f"version = {_ID_ROW} AND prefix IN ({marks(len(addresses))})"
    if not (
        rows := db.query(f"SELECT id, prefix, payload, sent FROM {outbox} WHERE {mine}", addresses)
    ):
        return
    names = [bytes(row[2]).decode() for row in rows]
    # A partition's name is its table's, a "#" and more.
    ids = dict(
        db.query(
            "SELECT lower(substring_index(name, '#', 1)) AS whole, sum(table_id) "
            f"FROM information_schema.innodb_{'sys_' * is_mariadb(db)}tables "
            f"GROUP BY whole HAVING whole IN ({marks(len(names))})",
            [name.lower() for name in names],
        )
    )
    for (id, address, _, known), name in zip(rows, names, strict=True):
        if (now := int(ids.get(name.lower(), -1))) != known:
            db.query(f"UPDATE {outbox} SET sent = {MARK} WHERE id = {MARK}", [now, id])
            if known:
                note = (uuid.uuid4().hex, VERSION, address, ANY_ROWS, 0, "", 0)
                db.query(f"INSERT INTO {outbox} {COLUMNS} VALUES ({marks(len(note))})", note)


def _triggers(
    db: RawConnection, outbox: str, table: TriggerTable
) -> Iterator[tuple[str | None, str, str, str]]:
    parts = {"outbox": outbox, "stem": table.stem, "address": db.literal(table.address)}
    for event, sides in notes.SIDES.items():
        rows = ", ".join(f"JSON_OBJECT({db.pairs(side, table.columns)})" for side in sides)
        yield table.schema, table.name, event, _ROWS.format(rows=rows, **parts)
    ((here,),) = db.query("SELECT DATABASE()")
    reached = [(table.schema or here, table.name)]
    deletes: dict[tuple[str, str], None] = {}
    updates: dict[tuple[str, str], list[str]] = {}
    for child in reached:
        for schema, name, column, on_delete, on_update in db.query(_PARENTS, child):
            if on_delete not in _IDLE:
                deletes[schema, name] = None
            if on_update not in _IDLE:
                updates.setdefault((schema, name), []).append(db.quote(column))
            if (schema, name) not in reached and not (on_delete in _IDLE and on_update in _IDLE):
                reached.append((schema, name))
    for schema, name in reached:
        spelled = None if schema == here else schema
        if (schema, name) in deletes:
            yield spelled, name, "DELETE", _ACTION.format(changed="TRUE", **parts)
        if columns := updates.get((schema, name)):
            changed = " OR ".join(f"NOT OLD.{each} <=> NEW.{each}" for each in columns)
            yield spelled, name, "UPDATE", _ACTION.format(changed=changed, **parts)


def _drop(db: RawConnection, table: TriggerTable, kept: set[str]) -> Iterator[str]:
    found = db.query(
        "SELECT trigger_name FROM information_schema.triggers "
        f"WHERE trigger_schema = {_schema(db, table)} "
        f"AND locate('{table.stem}', trigger_name) = 1"
    )
    for (name,) in found:
        if name not in kept:
            yield f"DROP TRIGGER IF EXISTS {db.qualified(table.schema, name)}"


def _schema(db: RawConnection, table: TriggerTable) -> str:
    return db.literal(table.schema) if table.schema else "DATABASE()"


def _id_row(db: RawConnection, table: TriggerTable) -> str:
    return db.literal(notes.digest(table.address) + notes.digest(table.schema or ""))

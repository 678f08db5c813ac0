"""PostgreSQL's triggers fire once a statement, and see all its rows."""

from collections.abc import Iterator

from tiered.contrib._sql.raw_connection import RawConnection
from tiered.contrib._sql.text.parameters import MARK
from tiered.contrib._sql.triggers.notes import ANY_ROWS, COLUMNS, MAX_ROWS, VERSION, TriggerTable

# It runs as its owner, so writers need no right to the outbox. It looks the columns up each time,
# so one that was dropped fails no write.
_FUNCTION = f"""\
CREATE OR REPLACE FUNCTION {{schema}}.tiered_note() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $tiered$
DECLARE
  pairs text; side text; size bigint; part jsonb; changed jsonb := '[]';
BEGIN
  SELECT string_agg(quote_literal(lower(attname)) || ', r.' || quote_ident(attname), ', ')
  INTO pairs FROM pg_attribute
  WHERE attrelid = TG_RELID AND NOT attisdropped AND lower(attname) = ANY (TG_ARGV[1:]);
  FOREACH side IN ARRAY CASE TG_OP
    WHEN 'INSERT' THEN ARRAY['new'] WHEN 'DELETE' THEN ARRAY['old']
    WHEN 'UPDATE' THEN ARRAY['old', 'new'] ELSE ARRAY[]::text[] END
  LOOP
    EXECUTE concat(
      'SELECT count(*), jsonb_agg(o) FROM (SELECT jsonb_build_object(', pairs,
      ') AS o FROM tiered_', side, ' r LIMIT {MAX_ROWS + 1}) s'
    ) INTO size, part;
    IF size = 0 THEN RETURN NULL; END IF;
    changed := changed || part;
  END LOOP;
  INSERT INTO {{schema}}.tiered_outbox {COLUMNS} VALUES (
    replace(gen_random_uuid()::text, '-', ''), {VERSION}, TG_ARGV[0],
    convert_to(CASE WHEN size <= {MAX_ROWS} THEN changed::text ELSE '{ANY_ROWS}' END, 'UTF8'),
    0, '', 0
  );
  RETURN NULL;
END $tiered$"""
_EVENTS = {
    "INSERT": "REFERENCING NEW TABLE AS tiered_new ",
    "UPDATE": "REFERENCING OLD TABLE AS tiered_old NEW TABLE AS tiered_new ",
    "DELETE": "REFERENCING OLD TABLE AS tiered_old ",
    "TRUNCATE": "",
}
_SCHEMA = f"SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass({MARK})"
# A statement on a partition fires only the partition's own triggers.
_PARTS = f"""
WITH RECURSIVE parts(id) AS (
  SELECT to_regclass({MARK})::oid UNION SELECT inhrelid FROM pg_inherits, parts WHERE inhparent = id
) SELECT id::regclass::text FROM parts WHERE id <> to_regclass({MARK}) ORDER BY 1"""


def install(db: RawConnection, outbox: str, table: TriggerTable) -> Iterator[str]:
    ((schema,),) = db.query(_SCHEMA, [outbox]) or [("public",)]
    yield _FUNCTION.format(schema=schema)
    yield f"REVOKE ALL ON FUNCTION {schema}.tiered_note() FROM PUBLIC"
    arguments = ", ".join(map(db.literal, [table.address, *table.columns]))
    for name in _parts(db, table):
        for event, rows in _EVENTS.items():
            yield (
                f"CREATE OR REPLACE TRIGGER {table.stem}{event.lower()} AFTER {event} ON {name} "
                f"{rows}FOR EACH STATEMENT EXECUTE FUNCTION {schema}.tiered_note({arguments})"
            )


def remove(db: RawConnection, outbox: str, table: TriggerTable) -> Iterator[str]:
    for name in _parts(db, table):
        for event in _EVENTS:
            yield f"DROP TRIGGER IF EXISTS {table.stem}{event.lower()} ON {name}"


def _parts(db: RawConnection, table: TriggerTable) -> list[str]:
    name = db.qualified(table.schema, table.name)
    return [name, *(part for (part,) in db.query(_PARTS, [name, name]))]

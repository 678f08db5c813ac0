"""What each database is asked about some names. `{names}` is their list, in lower case.

Every row is a name, a kind of fact and two texts. Schemas are not told apart: a column counts if
every table of that name has it, and any other fact if one does.
"""

from tiered.contrib._sql.text.words import STEADY

# Whether a routine outside an extension may ask about the session, or change it. Routines call each
# other, so one such routine counts for all.
_ANY_ROUTINE = """EXISTS (
    SELECT FROM pg_catalog.pg_proc p WHERE p.oid >= 16384 AND {also} AND NOT EXISTS (
      SELECT FROM pg_catalog.pg_depend WHERE objid = p.oid AND deptype = 'e'
    ) AND CASE WHEN prosrc = '' THEN pg_catalog.pg_get_functiondef(p.oid) ELSE prosrc END
      ~* '{words}')"""
_ASKS = _ANY_ROUTINE.format(
    also="prorettype <> 'trigger'::regtype",
    words=r"\m(current_(setting|user|role)|session_user|pg_has_role|show)\M",
)
_SETS = _ANY_ROUTINE.format(
    also="true", words=r"\m(set_config|(re)?set\s+(local|session|role|search_path|\w+\.\w+))\M"
)
_COLUMNS = """(
    SELECT string_agg(coalesce(attname::text, ''), ',' ORDER BY n)
    FROM unnest({numbers}) WITH ORDINALITY k(number, n)
    LEFT JOIN pg_catalog.pg_attribute ON attrelid = {table} AND attnum = number)"""
_ACTION = "CASE WHEN {0} = 'c' THEN 'CASCADE' WHEN {0} IN ('n', 'd') THEN 'SET' ELSE '' END"

# No tenant's table: an extension's, or one in a schema closed to a login that has no other roles.
_APART = """EXISTS (
    SELECT FROM pg_catalog.pg_depend
    WHERE classid = 'pg_catalog.pg_class'::regclass AND objid = rel.oid AND deptype = 'e'
  ) OR NOT (has_schema_privilege(session_user, relnamespace, 'USAGE') OR EXISTS (
    SELECT FROM pg_catalog.pg_auth_members WHERE pg_get_userbyid(member) = session_user))"""

# The ids of PostgreSQL's own objects are below 16384, and those of its compiled languages below 14.
_POSTGRESQL = f"""
WITH rel AS (
  SELECT c.*, lower(c.relname) AS name FROM pg_catalog.pg_class c
  WHERE lower(c.relname) IN ({{names}}) AND c.relkind IN ('r', 'p', 'v', 'f', 'm')
    AND c.oid >= 16384 AND (c.relpersistence <> 't' OR c.relnamespace = pg_my_temp_schema())
), routine AS (
  SELECT lower(proname) AS name, provolatile, prolang > 13 AS interpreted FROM pg_catalog.pg_proc
  WHERE lower(proname) IN ({{names}}) AND oid >= 16384 AND (provolatile <> 'i' OR prolang > 13)
)
SELECT name, 'table', relnamespace::regnamespace::text, concat_ws(' ',
    CASE WHEN relkind = 'm' THEN 'materialized' END, CASE WHEN relrowsecurity THEN 'secured' END,
    CASE WHEN relpersistence = 't' THEN 'temporary' END, CASE WHEN {_APART} THEN 'apart' END,
    CASE WHEN NOT has_table_privilege(oid, 'SELECT') THEN 'unreadable' END,
    CASE WHEN NOT has_any_column_privilege(oid, 'UPDATE') THEN 'unlockable' END,
    CASE WHEN NOT (has_table_privilege(oid, 'INSERT')
      AND has_schema_privilege(relnamespace, 'USAGE')) THEN 'closed' END
  ) FROM rel
UNION SELECT name, 'view', pg_catalog.pg_get_viewdef(oid), '' FROM rel WHERE relkind = 'v'
UNION SELECT name, 'policy', 'SELECT ' || pg_catalog.pg_get_expr(polqual, polrelid), ''
  FROM rel JOIN pg_catalog.pg_policy ON polrelid = rel.oid AND polqual IS NOT NULL
UNION SELECT name, 'column', attname::text,
  CASE WHEN bool_or(attgenerated <> '') THEN 'computed' END
  FROM rel JOIN pg_catalog.pg_attribute ON attrelid = rel.oid AND attnum > 0 AND NOT attisdropped
  GROUP BY name, attname HAVING count(*) = (SELECT count(*) FROM rel r WHERE r.name = rel.name)
UNION SELECT name, 'index', {_COLUMNS.format(numbers="indkey[:indnkeyatts - 1]", table="indrelid")},
  CASE WHEN indisunique THEN 'unique' END FROM rel JOIN pg_catalog.pg_index ON indrelid = rel.oid
UNION SELECT name, 'trigger', '', concat_ws(' ',
    CASE WHEN tgtype & 4 > 0 THEN 'INSERT' END, CASE WHEN tgtype & 40 > 0 THEN 'DELETE' END,
    CASE WHEN tgtype & 16 > 0 THEN 'UPDATE' END, CASE WHEN tgdeferrable THEN 'deferred' END
  ) FROM rel JOIN pg_catalog.pg_trigger ON tgrelid = rel.oid AND NOT tgisinternal
  WHERE left(tgname, 7) <> 'tiered_'
UNION SELECT name, 'trigger', '',
  CASE ev_type WHEN '2' THEN 'UPDATE' WHEN '3' THEN 'INSERT' ELSE 'DELETE' END
  FROM rel JOIN pg_catalog.pg_rewrite ON ev_class = rel.oid AND ev_type <> '1'
UNION SELECT name, 'trigger', '', 'INSERT UPDATE' FROM rel JOIN (
    SELECT tableoid, oid, adrelid FROM pg_catalog.pg_attrdef
    UNION ALL SELECT tableoid, oid, conrelid FROM pg_catalog.pg_constraint WHERE contype = 'c'
  ) part(class, id, owner) ON owner = rel.oid
  JOIN pg_catalog.pg_depend ON classid = class AND objid = id
  JOIN pg_catalog.pg_proc p ON refclassid = p.tableoid AND refobjid = p.oid
  WHERE provolatile = 'v' AND prolang > 13
UNION SELECT name, 'key', c.relname::text, concat_ws(';',
    {_ACTION.format("confdeltype")}, {_ACTION.format("confupdtype")},
    {_COLUMNS.format(numbers="conkey", table="conrelid")},
    {_COLUMNS.format(numbers="confkey", table="confrelid")},
    CASE WHEN c.relnamespace = rel.relnamespace THEN 'near' ELSE '' END
  ) FROM rel JOIN pg_catalog.pg_constraint ON confrelid = rel.oid
  JOIN pg_catalog.pg_class c ON c.oid = conrelid
UNION SELECT name, 'parent', c.relname::text, '' FROM rel
  JOIN pg_catalog.pg_inherits ON inhrelid = rel.oid JOIN pg_catalog.pg_class c ON c.oid = inhparent
UNION SELECT name, 'child', c.relname::text, '' FROM rel
  JOIN pg_catalog.pg_inherits ON inhparent = rel.oid JOIN pg_catalog.pg_class c ON c.oid = inhrelid
UNION SELECT name, 'routine', '', concat_ws(' ', CASE WHEN provolatile <> 'v' THEN 'stable' END,
  CASE WHEN interpreted AND {_ASKS} THEN 'personal' END,
  CASE WHEN interpreted AND {_SETS} THEN 'sets' END) FROM routine
"""

_OWN = "NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')"
_RULE = "CASE WHEN {0} IN ('RESTRICT', 'NO ACTION') THEN '' ELSE {0} END"
# Apart, since their columns have collations that do not mix.
_MYSQL = [
    f"""SELECT lower(table_name), 'table', table_schema, '' FROM information_schema.tables
    WHERE lower(table_name) IN ({{names}}) AND table_schema {_OWN}""",
    f"""SELECT lower(table_name), 'view', view_definition, '' FROM information_schema.views
    WHERE lower(table_name) IN ({{names}}) AND table_schema {_OWN}""",
    f"""SELECT name, 'column', col, CASE WHEN min(auto) THEN 'auto' WHEN max(computed)
      THEN 'computed' END FROM (
      SELECT lower(table_name) AS name, column_name AS col, locate('auto_inc', extra) AS auto,
        extra REGEXP 'on update|(VIRTUAL|STORED) GENERATED' AS computed,
        sum(ordinal_position = 1) OVER (PARTITION BY lower(table_name)) AS total
      FROM information_schema.columns
      WHERE lower(table_name) IN ({{names}}) AND table_schema {_OWN}
    ) c GROUP BY name, col HAVING count(*) = max(total)""",
    f"""SELECT lower(table_name), 'index', group_concat(
        CASE WHEN sub_part IS NULL THEN coalesce(column_name, '') ELSE '' END ORDER BY seq_in_index
      ), CASE WHEN max(non_unique) = 0 THEN 'unique' END
    FROM information_schema.statistics
    WHERE lower(table_name) IN ({{names}}) AND table_schema {_OWN}
    GROUP BY table_schema, table_name, index_name""",
    """SELECT lower(event_object_table), 'trigger', action_statement, event_manipulation
    FROM information_schema.triggers
    WHERE lower(event_object_table) IN ({names}) AND left(trigger_name, 7) <> 'tiered_'""",
    f"""SELECT lower(r.referenced_table_name), 'key', r.table_name, concat_ws(';',
      {_RULE.format("delete_rule")}, {_RULE.format("update_rule")},
      group_concat(k.column_name ORDER BY k.ordinal_position),
      group_concat(k.referenced_column_name ORDER BY k.ordinal_position),
      CASE WHEN min(k.table_schema = k.referenced_table_schema) THEN 'near' ELSE '' END)
    FROM information_schema.referential_constraints r JOIN information_schema.key_column_usage k
      USING (constraint_schema, constraint_name, table_name)
    WHERE lower(r.referenced_table_name) IN ({{names}}) AND k.referenced_column_name IS NOT NULL
    GROUP BY constraint_schema, constraint_name, r.referenced_table_name, r.table_name,
      delete_rule, update_rule""",
    f"""SELECT lower(routine_name), 'routine', routine_definition, ''
    FROM information_schema.routines
    WHERE lower(routine_name) IN ({{names}}) AND routine_schema {_OWN}""",
]

_SQLITE = f"""
WITH every AS (SELECT * FROM sqlite_master UNION ALL SELECT * FROM sqlite_temp_master),
rel AS (SELECT lower(tbl_name) AS owner, * FROM every WHERE lower(tbl_name) IN ({{names}})),
tables AS (SELECT * FROM rel WHERE type = 'table')
SELECT owner, 'view', sql, '' FROM rel WHERE type = 'view'
UNION SELECT owner, 'trigger', sql, substr(sql, 1, instr(upper(sql), 'BEGIN'))
  FROM rel WHERE type = 'trigger' AND substr(name, 1, 7) <> 'tiered_'
UNION SELECT owner, 'table', '', CASE WHEN sql LIKE '%CONFLICT%REPLACE%' THEN 'replaces' END
  FROM tables
UNION SELECT owner, 'column', c.name, CASE WHEN hidden > 1 THEN 'computed'
    WHEN pk AND upper(c.type) = 'INTEGER' AND NOT EXISTS (
      SELECT 1 FROM pragma_index_list(tables.name) WHERE origin = 'pk'
    ) THEN 'auto' END
  FROM tables, pragma_table_xinfo(tables.name) c
UNION SELECT owner, 'index', (
    SELECT group_concat(name) FROM pragma_table_info(tables.name) WHERE pk
  ), 'unique' FROM tables
UNION SELECT owner, 'index', (
    SELECT group_concat(CASE WHEN coll = 'BINARY' THEN coalesce(name, '') ELSE '' END)
    FROM pragma_index_xinfo(i.name) WHERE key
  ), CASE WHEN i."unique" THEN 'unique' END FROM tables, pragma_index_list(tables.name) i
UNION SELECT lower(k."table"), 'key', t.name, {_RULE.format("on_delete")} || ';' ||
    {_RULE.format("on_update")} || ';' || group_concat(k."from") || ';' ||
    coalesce(group_concat(k."to"), '') || ';near'
  FROM every t, pragma_foreign_key_list(t.name) k
  WHERE t.type = 'table' AND lower(k."table") IN ({{names}}) GROUP BY t.name, k.id
"""

QUERIES = {"postgresql": [_POSTGRESQL], "mysql": _MYSQL, "sqlite": [_SQLITE]}

# The names that may hide a call. With "routine": those that have a built-in function's name, or
# that take a row and so look like its column. With "view": all views, if any function may write.
_STEADY = ", ".join(map(repr, sorted(STEADY)))
LOOKALIKES = {
    "postgresql": f"""SELECT lower(proname), 'routine' FROM pg_catalog.pg_proc p
    LEFT JOIN pg_catalog.pg_type t ON t.oid = proargtypes[0]
    WHERE p.oid >= 16384 AND (provolatile <> 'i' OR prolang > 13) AND (lower(proname) IN ({_STEADY})
      OR pronargs - pronargdefaults <= 1 AND typtype IN ('c', 'p'))
    UNION SELECT lower(relname), 'view' FROM pg_catalog.pg_class
    WHERE relkind = 'v' AND oid >= 16384 AND EXISTS (
      SELECT FROM pg_catalog.pg_proc WHERE oid >= 16384 AND provolatile = 'v' AND prolang > 13)""",
    "mysql": f"""SELECT CAST(lower(routine_name) AS BINARY), 'routine'
    FROM information_schema.routines
    WHERE lower(routine_name) IN ({_STEADY}) AND routine_schema {_OWN}
    UNION SELECT CAST(lower(table_name) AS BINARY), 'view' FROM information_schema.tables
    WHERE table_type = 'VIEW' AND table_schema {_OWN} AND EXISTS (
      SELECT 1 FROM information_schema.routines
      WHERE routine_type = 'FUNCTION' AND routine_schema {_OWN})""",
}

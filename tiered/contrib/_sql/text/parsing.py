"""Parses a statement with sqlglot. One that the parser cannot account for gives None."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.errors import SqlglotError

from tiered.contrib._sql.text.conditions import pins_of, term_of
from tiered.contrib._sql.text.reading import outputs_of, reads_in
from tiered.contrib._sql.text.statement import (
    COMPUTED,
    Conflict,
    Read,
    Slot,
    Statement,
    Term,
    Verb,
    Write,
)
from tiered.contrib._sql.text.steps import REMEMBERED
from tiered.contrib._sql.text.words import QUALIFIED, QUOTED, SYSTEM_COLUMNS

# Parsing takes about 2 µs a character.
LONGEST = 500_000
_DIALECTS = {"postgresql": "postgres", "mssql": "tsql", "microsoft": "tsql"}
_TABLE = rf"(?P<table>{QUALIFIED})"
# Other statements, as ones that read and write the same tables.
_EQUIVALENTS = [
    (re.compile(rf"^\s*{pattern}", re.I | re.S), replacement)
    for pattern, replacement in [
        (r"DECLARE\s.*?\sCURSOR\s.*?\bFOR\s", ""),
        (r"COPY\s*\((.*)\)\s*TO\s.*", r"SELECT max(*) FROM (\1) copied"),
        (rf"COPY\s+{_TABLE}\s*(?:\([^)]*\)\s*)?TO\s.*", r"SELECT max(*) FROM \g<table>"),
        (rf"COPY\s+{_TABLE}\s*(?:\([^)]*\)\s*)?FROM\s.*", r"INSERT INTO \g<table> SELECT NULL"),
        (rf"LOAD\s.*?\sINTO\s+TABLE\s+{_TABLE}.*", r"REPLACE INTO \g<table> SELECT NULL"),
        (r"TABLE\s", "SELECT * FROM "),
        (r"(\w+)(?:\s+(?:LOW_PRIORITY|HIGH_PRIORITY|DELAYED|QUICK|IGNORE))+\s", r"\1 "),
        (r"UPDATE\s+OR\s+(?:IGNORE|FAIL|ABORT|ROLLBACK)\s", "UPDATE "),
        (r"REPLACE\s", "INSERT OR REPLACE "),
    ]
]
_PARSED = re.compile(r"[\s(]*(?:SELECT|WITH|VALUES|INSERT|UPDATE|DELETE|MERGE)\b", re.I)
_UPDATE_REPLACES = re.compile(r"^\s*UPDATE\s+OR\s+REPLACE\s", re.I)
# In MySQL, double quotes hold a string or a name, as its mode says.
_STRING_OR_NAME = "_tiered_quoted_"


def parse(shape: str, vendor: str) -> Statement | None:
    return _remembered(shape, vendor) if len(shape) <= REMEMBERED else _parse(shape, vendor)


def _parse(text: str, vendor: str) -> Statement | None:
    for pattern, replacement in _EQUIVALENTS:
        text = pattern.sub(replacement, text, count=1)
    text, replaces = _UPDATE_REPLACES.subn("UPDATE ", text)
    if len(text) > LONGEST or not _PARSED.match(text):
        return None
    if vendor == "mysql":
        text = re.sub(QUOTED[vendor], lambda m: _STRING_OR_NAME if m[0][0] == '"' else m[0], text)
        if re.search(r"/\*M?!", text):  # Code that only some versions run.
            return None
    try:
        dialect = Dialect.get_or_raise(_DIALECTS.get(vendor, vendor))
        (root,) = dialect.parse(text)
        if root is None or root.find(exp.Command):
            return None
        writes = list(_Writes(root, dialect))
        reads = list(reads_in(root))
        settings = list(_settings(root))
    except (SqlglotError, RecursionError, ValueError, LookupError, AttributeError):  # An odd tree.
        return None
    if replaces:
        writes = [Write(each.table, Verb.ANY, each.sql) for each in writes]
    if _STRING_OR_NAME in text:
        reads = [Read(each.table, each.pins) for each in reads]
    names = frozenset((each.db.lower(), each.name.lower()) for each in root.find_all(exp.Table))
    return Statement(reads, writes, settings, names)


_remembered = functools.lru_cache(maxsize=2048)(_parse)


def _settings(root: Any) -> Iterator[list[Term]]:
    for call in root.find_all(exp.Anonymous):
        if call.name.lower() == "set_config":
            once = call.parent_select is root and not (
                root.args.get("from_") or root.find(exp.Where)
            )
            name, value, local = map(term_of, call.expressions)
            yield [name, value if once else COMPUTED, local]


class _Writes:
    def __init__(self, root: Any, dialect: Dialect) -> None:
        self._root = root
        self._dialect = dialect

    def __iter__(self) -> Iterator[Write]:
        for node in self._root.find_all(exp.Insert, exp.Update, exp.Delete, exp.Merge):
            if not isinstance(node.parent, exp.When):  # A branch of a MERGE.
                yield from self._of(node)

    def _of(self, node: Any) -> Iterator[Write]:
        table = node.this.this if isinstance(node.this, exp.Schema) else node.this
        if not (isinstance(table, exp.Table) and table.name):
            raise ValueError("no plain target")
        verb = Verb.__members__.get(node.key.upper(), Verb.ANY)
        if str(node.args.get("alternative")).upper() == "REPLACE":
            verb |= Verb.DELETE
        by_alias = node.args.get("tables") or (self._dialect == "mysql" and node.args.get("using"))
        if table.args.get("joins") or by_alias:
            yield from self._of_several(node, verb)
            return
        alias = table.args["alias"].this.sql(self._dialect) if table.alias else ""
        returned = node.args["returning"].expressions if node.args.get("returning") else []
        beside = any(node.args.get(part) for part in ("from_", "using"))
        outputs = outputs_of(returned, table.alias_or_name.lower(), alone=not beside)
        main = node is self._root
        write = Write(table.name.lower(), verb, self._name(table), alias)
        write = write._replace(is_main=main, outputs=outputs if main else {})
        if isinstance(node, exp.Insert):
            yield _insert(node, write)
        elif isinstance(node, exp.Merge):
            yield write
        else:
            where = node.args.get("where")
            # EXISTS gives the same answer whichever rows a LIMIT leaves.
            cuts = any(not each.find_ancestor(exp.Exists) for each in node.find_all(exp.Limit))
            yield write._replace(
                assigned=_assigned(node.expressions) if verb is Verb.UPDATE else None,
                pins=pins_of(node).get(id(table), {}),
                selectable=main and not (beside or cuts or node.args.get("with_")),
                reads_others=bool(where and where.find(exp.Table)),
            )

    def _of_several(self, node: Any, verb: Verb) -> Iterator[Write]:
        """MySQL's updates and deletes over joins, which name their targets by alias."""
        sources = node.args.get("using") or [node.this]
        if isinstance(node, exp.Update):
            named = {each.this.table.lower() for each in node.expressions}
        else:
            targets = node.args.get("tables") or node.this.find_all(exp.Table)
            named = {each.name.lower() for each in targets}
        tables = [table for source in sources for table in source.find_all(exp.Table)]
        known = named <= {table.alias_or_name.lower() for table in tables}
        assigned = _assigned(node.expressions) if verb is Verb.UPDATE else None
        for table in tables:
            if not known or table.alias_or_name.lower() in named:
                terms = assigned and dict.fromkeys(assigned, COMPUTED)
                yield Write(table.name.lower(), verb, self._name(table), assigned=terms)

    def _name(self, table: Any) -> str:
        return ".".join(part.sql(self._dialect) for part in table.parts)


def _insert(node: exp.Insert, write: Write) -> Write:
    names = [each.name.lower() for each in node.this.expressions]
    names = names if SYSTEM_COLUMNS.isdisjoint(names) else []
    if names and isinstance(values := node.expression, exp.Values):
        rows = [
            zip(names, map(term_of, row.expressions), strict=True) for row in values.expressions
        ]
        write = write._replace(rows=list(map(dict, rows)))
    elif names and (arrays := _unnested(node.expression)):
        write = write._replace(rows=[dict(zip(names, arrays, strict=True))])
    if Verb.DELETE in write.verb:
        return write._replace(conflict=Conflict(kept=frozenset(names)))
    clause = node.args.get("conflict")
    if not (clause and clause.expressions):
        return write
    key = [each.this for each in clause.args.get("conflict_keys") or ()]
    plain = all(isinstance(each, exp.Column) for each in key)
    proposed = {"excluded", node.expression.alias.lower() if node.expression else ""} - {""}
    kept = frozenset(
        each.this.name.lower() for each in clause.expressions if _keeps(each, proposed)
    )
    return write._replace(
        verb=Verb.INSERT | Verb.UPDATE,
        assigned=_assigned(clause.expressions),
        conflict=Conflict(tuple(each.name.lower() for each in key if plain), kept),
    )


def _unnested(query: Any) -> list[Term]:
    """The arrays of `SELECT * FROM UNNEST(...)`, which is how Django inserts many rows."""
    clauses = {name for name, value in query.args.items() if value} if query else set()
    source = query.args["from_"].this if clauses == {"expressions", "from_"} else None
    if not (isinstance(source, exp.Unnest) and query.is_star and len(query.expressions) == 1):
        return []
    terms = map(term_of, source.expressions)
    return [each._replace(spread=True) if type(each) is Slot else COMPUTED for each in terms]


def _assigned(assignments: list[Any]) -> dict[str, Term] | None:
    found = {}
    for each in assignments:
        if isinstance(each.this, exp.Column):
            found[each.this.name.lower()] = term_of(each.expression)
            if each.this.table:  # To PostgreSQL, a column with fields.
                found[each.this.table.lower()] = COMPUTED
        else:  # Several columns, or a part of one.
            found |= {name.name.lower(): COMPUTED for name in each.this.find_all(exp.Identifier)}
    return None if _STRING_OR_NAME in found or found.keys() & SYSTEM_COLUMNS else found


def _keeps(assignment: Any, proposed: set[str]) -> bool:
    value = assignment.expression
    if isinstance(value, exp.Anonymous) and value.name.upper() == "VALUES":
        value = value.expressions[0]
    elif not (isinstance(value, exp.Column) and value.table.lower() in proposed):
        return False
    return bool(value.name.lower() == assignment.this.name.lower())

"""Finds the tables that a statement reads, with the rows and columns that matter of each."""

from collections.abc import Iterable, Iterator
from typing import Any

from sqlglot import exp

from tiered.contrib._sql.text.conditions import pins_of, term_of
from tiered.contrib._sql.text.parameters import SLOT
from tiered.contrib._sql.text.statement import COMPUTED, Pins, Read
from tiered.contrib._sql.text.words import SYSTEM_COLUMNS

# With any other clause, such as GROUP BY or OFFSET, a row counts though it is not in the result.
_ROW_BY_ROW = {"expressions", "from_", "joins", "where", "order", "limit"}


def reads_in(root: Any) -> Iterator[Read]:
    pinned: dict[int, Pins] = {}
    for query in root.find_all(exp.Select):
        pinned |= pins_of(query)
    mentions = list(root.find_all(exp.Column, exp.Star))
    # These compare columns that the text does not name.
    implicit = any(j.args.get("using") or j.method for j in root.find_all(exp.Join))
    listed = _listed_sources(root)
    for table in root.find_all(exp.Table):
        if not table.name or isinstance(table.parent, exp.Lock) or is_common_table(table):
            continue
        read, alias = Read(table.name.lower(), pinned.get(id(table), {})), _alias(table)
        if not (implicit or table.alias_column_names or not isinstance(root, exp.Query)):
            own = frozenset(each.name.lower() for each in mentions if _table(each) == alias)
            read = read._replace(columns=_columns(mentions, alias), qualified=own - {"*"})
            if any(table is each for each in listed):
                read = _with_outputs(read, root, table, alone=len(listed) == 1)
        yield read
    for test in root.find_all(exp.In):
        if (field := test.args.get("field")) and not SLOT.search(field.name):
            yield Read(field.name.lower())  # SQLite's `x IN table`.


def is_common_table(table: exp.Table) -> bool:
    """Whether it names a WITH query. Inside its own, or an earlier one, it may name a table."""
    node: Any = table
    while not table.db and (parent := node.parent):
        visible = []
        if isinstance(parent, exp.With):
            recursive = parent.args.get("recursive")
            visible = parent.expressions if recursive else parent.expressions[: node.index]
        elif (clause := parent.args.get("with_")) and clause is not node:
            visible = clause.expressions
        if any(each.alias == table.name for each in visible):
            return True
        node = parent
    return False


def outputs_of(selected: list[Any], alias: str, *, alone: bool) -> dict[str, int]:
    """The positions of a table's columns in a select list or a RETURNING."""
    if any(each.is_star for each in selected):
        return {"*": 0} if alone and len(selected) == 1 else {}
    own = (alias, "") if alone else (alias,)
    columns = enumerate(each.unalias() for each in selected)
    return {c.name.lower(): at for at, c in columns if type(c) is exp.Column and _table(c) in own}


def _listed_sources(root: Any) -> list[Any]:
    """The query's tables, if its result has one row for each combination of rows that it finds."""
    clauses = {name for name, value in root.args.items() if value}
    if not (isinstance(root, exp.Select) and "from_" in clauses and clauses <= _ROW_BY_ROW):
        return []
    joins, values = root.args.get("joins") or [], [each.unalias() for each in root.expressions]
    # Any function may be an aggregate.
    plain = all(isinstance(v, exp.Column | exp.Star) or term_of(v) is not COMPUTED for v in values)
    if not plain or root.find(exp.Window) or any(j.side not in ("", "LEFT") for j in joins):
        return []
    return [each.this for each in (root.args["from_"], *joins)]


def _with_outputs(read: Read, root: Any, table: Any, *, alone: bool) -> Read:
    selected, alias = root.expressions, _alias(table)
    own_join = table.parent if isinstance(table.parent, exp.Join) else None
    others = [root.args.get("where"), root.args.get("order"), *(root.args.get("joins") or ())]
    mentions = _mentions(each for each in others if each and each is not own_join)
    # ORDER BY may name an output by its alias or its number.
    names = {each.name.lower() for each in mentions if not _table(each)}
    terms = [term_of(each.this) for each in getattr(root.args.get("order"), "expressions", ())]
    numbers = [term for term in terms if term is not COMPUTED]
    unsure = any(type(n) is not int for n in numbers) or any(each.is_star for each in selected)
    for number, each in enumerate(selected, 1):
        if each.alias.lower() in names or number in numbers or (numbers and unsure):
            mentions += _mentions([each])
    filters = _columns(mentions, alias)
    # When a row on the far side of a LEFT JOIN goes, NULLs take its place and may pass a filter.
    if filters is None or (own_join and own_join.side and filters):
        return read
    joined_by = _columns(_mentions([own_join] if own_join else []), alias)
    if joined_by is None:
        return read
    outputs = outputs_of(selected, alias, alone=alone)
    return read._replace(filters=filters | joined_by, outputs=outputs)


def _mentions(nodes: Iterable[Any]) -> list[Any]:
    return [each for node in nodes for each in node.find_all(exp.Column, exp.Star)]


def _columns(mentions: Iterable[Any], alias: str) -> frozenset[str] | None:
    """The mentioned columns that may belong to the table with this alias. None for all."""
    found = set()
    for each in mentions:
        if isinstance(each, exp.Star):
            if not isinstance(each.parent, exp.Column | exp.Count):
                return None
        elif (table := _table(each)) in (alias, "") and not SLOT.fullmatch(each.name):
            if each.is_star or (not table and each.name.lower() == alias):  # The whole row.
                return None
            found.add(each.name.lower())
    return None if found & SYSTEM_COLUMNS else frozenset(found)


def _alias(table: Any) -> str:
    return str(table.alias_or_name.lower())


def _table(column: Any) -> str:
    return str(column.text("table").lower())

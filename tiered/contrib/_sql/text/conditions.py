"""Finds the columns that a condition pins to given values."""

from collections.abc import Iterator
from typing import Any

from sqlglot import exp

from tiered.contrib._sql.text.parameters import SLOT, cast
from tiered.contrib._sql.text.statement import COMPUTED, Pins, Slot, Term

_TYPE = exp.DataType.Type
_KINDS = {
    **dict.fromkeys([_TYPE.TEXT, _TYPE.VARCHAR, _TYPE.UUID], str),
    **dict.fromkeys([_TYPE.SMALLINT, _TYPE.INT, _TYPE.BIGINT], int),
}


def term_of(node: Any) -> Term:
    casts: tuple[type | None, ...] = ()
    while isinstance(node, exp.Paren) or type(node) is exp.Cast:
        if to := node.args.get("to"):
            to = to.expressions[0] if to.this is _TYPE.ARRAY else to
            if to.expressions:  # A length may cut any value short.
                return COMPUTED
            casts = (_KINDS.get(to.this), *casts)
        node = node.this
    if isinstance(node, exp.Column) and (found := SLOT.fullmatch(node.name)):
        return Slot(int(found[1]), casts=casts)
    if isinstance(node, exp.Literal) and (node.is_string or node.is_int):
        return COMPUTED if SLOT.search(node.name) else cast(node.to_py(), casts)
    if isinstance(node, exp.Boolean):
        return node.this
    return None if isinstance(node, exp.Null) else COMPUTED


def pins_of(query: Any) -> dict[int, Pins]:
    """The values that a statement's conditions require, by the `id` of each table's node."""
    first: Any = query.args.get("from_") if isinstance(query, exp.Select) else query
    joins = query.args.get("joins") or []
    sources = [each.this for each in (first, *joins) if each]
    by_alias = {each.alias_or_name.lower(): each for each in sources}
    if len(by_alias) < len(sources) or any(each.alias_column_names for each in sources):
        return {}
    beside = first is query and any(map(query.args.get, ("from_", "using")))
    alone = len(sources) == 1 and not beside and not sources[0].args.get("joins")
    only = next(iter(by_alias)) if alone else ""

    # Each term, and the one table that it holds for if that is the far side of a LEFT JOIN.
    where = query.args.get("where")
    terms: list[tuple[Any, str]] = [(term, "") for term in _conjuncts(where and where.this)]
    if all(join.side in ("", "LEFT") for join in joins):
        for join in joins:
            far = join.side and (join.this.alias_or_name.lower() or "?")
            terms += [(term, far) for term in _conjuncts(join.args.get("on"))]

    pins: dict[str, dict[str, Any]] = {alias: {} for alias in by_alias}
    for _ in sources:  # Each round carries the values over one more join.
        for term, far in terms:
            for column, others in _equalities(term):
                alias = column.table.lower() or only
                if alias and alias in pins and far in ("", alias) and not column.db:
                    values = [value for each in others for value in _values(each, pins)]
                    if all(value is not COMPUTED for value in values):
                        pins[alias].setdefault(column.name.lower(), values)
    return {id(by_alias[alias]): found for alias, found in pins.items()}


def _conjuncts(condition: Any) -> Iterator[Any]:
    waiting = [condition] if condition else []
    for each in waiting:
        if isinstance(each, exp.And | exp.Paren):
            waiting += each.iter_expressions()
        else:
            yield each


def _equalities(term: Any) -> Iterator[tuple[exp.Column, list[Any]]]:
    sides = []
    if isinstance(term, exp.In) and term.expressions:
        sides = [(term.this, term.expressions)]
    elif isinstance(term, exp.EQ):
        sides = [(term.this, [term.expression]), (term.expression, [term.this])]
    for column, others in sides:
        if isinstance(column, exp.Column):
            yield column, others
        elif isinstance(column, exp.Tuple) and all(isinstance(row, exp.Tuple) for row in others):
            for at, part in enumerate(column.expressions):
                if isinstance(part, exp.Column):
                    yield part, [row.expressions[at] for row in others]


def _values(node: Any, pins: dict[str, dict[str, Any]]) -> list[Any]:
    if isinstance(node, exp.Any):
        array = term_of(node.this)
        return [array._replace(spread=True) if type(array) is Slot else COMPUTED]
    if isinstance(node, exp.Column) and node.table and not node.db:
        return list(pins.get(node.table.lower(), {}).get(node.name.lower(), [COMPUTED]))
    return [term_of(node)]

"""A result's rows. They keep their columns' names, but not the column objects."""

from functools import lru_cache
from typing import Any

from sqlalchemy.engine import Row, RowMapping, result_tuple
from sqlalchemy.sql import quoted_name

from tiered._values import registry
from tiered._values.kind import Kind
from tiered._values.refusal import Refusal

_maker = lru_cache(maxsize=256)(result_tuple)


def _split(row: Any) -> list[Any]:
    names, cells = (row._fields, row) if type(row) is Row else (list(row), row.values())
    if len(names) != len(row):
        raise Refusal("is a row with a column that has no name")
    return [tuple(map(str.__str__, names)), *cells]


def _build(parts: list[Any]) -> Any:
    names = list.pop(parts, 0)
    if type(names) is not tuple or len(names) != len(parts):
        raise ValueError
    return _maker(names)(parts)


_NAME = Kind(quoted_name, convert=str.__str__)  # the keys of dict(row._mapping)
registry.add_family(quoted_name, lambda _: _NAME)
registry.add(
    Kind(Row, _split, _build, frozen=True, inexact=True),
    Kind(RowMapping, _split, lambda parts: _build(parts)._mapping, frozen=True, inexact=True),
)

"""The walk for long lists and dicts: a column of like cells at a time, by loops that run in C.

It is five to ten times as quick as a walk item by item. It does not look for an int beyond 64 bits
or a lone surrogate. msgspec raises on those, and the value is then walked item by item.
"""

from collections import deque
from datetime import UTC, datetime
from gc import get_referents
from itertools import chain, islice, repeat
from operator import attrgetter, countOf, is_, setitem
from sys import getsizeof
from types import NoneType
from typing import Any

from tiered._values.exact.copying import FLAT_LIST, SHARE, plan_for_each, plan_of, plan_with
from tiered._values.exact.walk import Trail, Walk, Walked, enter, own_size
from tiered._values.kind import Kind, extensions
from tiered._values.limits import MAX_MEMORY, too_large
from tiered._values.memory import FLOAT, GC, INT, LONGEST_NAME, STR, footprint
from tiered._values.refusal import Refusal, key_step

_LONG = 24  # With fewer cells, a walk item by item is quicker.
_WIDEST_ROW = 64
_DEEPEST = 20  # Below this, only a walk item by item would notice a cycle.
_SAMPLES = 8
_TEXT = frozenset({str, bytes})
_SCALARS = frozenset({str, int, float, bool, bytes, NoneType})


class ColumnWalk(Walk):
    """For a column, `Walked` has the cells' wire forms, in the same list if none differs from its
    cell, and one plan for them all."""

    def _container(self, parts: Any, owner: Any, trail: Trail, kind: Kind | None) -> Walked:
        is_dict = type(parts) is dict
        if len(parts) > (_WIDEST_ROW if is_dict else _LONG) and len(trail) <= _DEEPEST:
            cells = list(parts.values()) if is_dict else parts
            if len(types := _types(cells)) == 1 or types <= _SCALARS:
                self._weigh(getsizeof(parts))
                wires, plan = self._column(cells, enter(owner, trail), types)
                if not is_dict:
                    return wires, plan_for_each(False, plan)
                mapping = parts if wires is cells else dict(zip(parts, wires, strict=True))
                return self._with_keys(mapping, plan_for_each(True, plan), owner, trail)
        return Walk._container(self, parts, owner, trail, kind)

    def _column(self, cells: list[Any], trail: Trail, types: set[type]) -> Walked:
        if types <= _SCALARS or (types == {datetime} and _in_utc(cells)):
            self._weigh(_size_of_scalars(cells, types))
            return cells, SHARE
        column, size = None, self.size
        if len(cells) >= _LONG and len(trail) <= _DEEPEST:
            cls = type(cells[0])
            if len(types) > 1:
                column = self._by_type(cells, trail, types)
            elif cls is dict or cls is list:
                column = self._rows(cells, cells, trail)
            elif cls in self._kinds:
                column = self._instances(cells, trail, *self._kinds[cls])
        if column:
            return column
        self.size = size
        try:
            wires, plans = zip(*map(self.visit, cells, repeat(trail)), strict=True)
        except Refusal as refusal:
            raise refusal.inside("[...]") from None
        plan = plans[0] if plans.count(plans[0]) == len(plans) else None
        return cells if all(map(is_, wires, cells)) else list(wires), plan

    def _by_type(self, cells: list[Any], trail: Trail, types: set[type]) -> Walked:
        groups: dict[type, list[Any]] = {cls: [] for cls in types}
        deque(map(list.append, map(groups.__getitem__, map(type, cells)), cells), 0)
        columns = {cls: self._column(group, trail, {cls}) for cls, group in groups.items()}
        if any(columns[cls][0] is not group for cls, group in groups.items()):
            rest = {cls: iter(wires) for cls, (wires, _) in columns.items()}
            cells = list(map(next, map(rest.__getitem__, map(type, cells))))
        return cells, SHARE if all(plan == SHARE for _, plan in columns.values()) else None

    def _instances(self, cells: list[Any], trail: Trail, number: int, kind: Kind) -> Walked | None:
        if self.size + getsizeof(()) * len(cells) > MAX_MEMORY:  # Before millions are split.
            raise too_large()
        size, parts = self.size, list(map(kind.split, cells))
        if kind.atom:
            wires, plan = self._column(parts, (), _types(parts))[0], FLAT_LIST
            if kind.frozen:
                self.size = size + footprint(cells[0]) * len(cells)
        elif column := self._rows(parts, cells, trail):
            wires, plan = column
            self._weigh(own_size(cells[0], parts[0], kind) * len(cells))
        else:
            return None
        return extensions(number, wires), plan_of(number, kind, plan)

    def _rows(self, rows: list[Any], owners: list[Any], trail: Trail) -> Walked | None:
        """For dicts, or for lists. None if they need a walk item by item."""
        first, is_dict, width = rows[0], type(rows[0]) is dict, len(rows[0])
        regular = width <= _WIDEST_ROW and countOf(map(len, rows), width) == len(rows)
        size_of: Any = type(first).__sizeof__
        size = size_of(first) * len(rows) if regular else sum(map(size_of, rows))
        self._weigh(size + GC * len(rows))
        # gc lists a dict's keys beside its values, unless every key is exactly a str.
        cells = get_referents(*rows) if is_dict else list(chain.from_iterable(rows))
        if len(cells) != (width * len(rows) if regular else sum(map(len, rows))):
            return None
        if is_dict:
            self._weigh(sum(len(key) for key in first if len(key) > LONGEST_NAME) * len(rows))
        columns = _columns(rows, cells) if regular else None
        types = _types(cells) if columns is None else set().union(*(t for *_, t in columns))
        # Rows that appear twice may lead to a cycle, or multiply at each level. At the top, where
        # the check costs most, it is left to the level below.
        if not (types <= _SCALARS or len(trail) == 1 or len(set(map(id, owners))) == len(owners)):
            return None
        if columns is None:
            return self._ragged(rows, cells, (*trail, 0), types)
        wires, mutable = rows, {}
        for place, column, types in columns:
            try:
                changed, plan = self._column(column, (*trail, 0), types)
            except Refusal as refusal:
                raise refusal.inside(key_step(place)) from None
            if changed is not column:
                wires = list(map(type(first).copy, rows)) if wires is rows else wires
                deque(map(setitem, wires, repeat(place), changed), 0)
            if plan != SHARE:
                mutable[place] = plan
        return wires, plan_with(is_dict, width, mutable)

    def _ragged(self, rows: list[Any], cells: list[Any], trail: Trail, types: set[type]) -> Walked:
        """The cells of all the rows, as one column."""
        is_dict = type(rows[0]) is dict
        if is_dict and not types <= _SCALARS:  # In the order of their keys.
            cells = list(chain.from_iterable(map(dict.values, rows)))
        wires, plan = self._column(cells, trail, types)
        if wires is not cells:
            rest = iter(wires)
            rows = [
                dict(zip(row, rest, strict=False)) if is_dict else list(islice(rest, len(row)))
                for row in rows
            ]
        return rows, plan_for_each(is_dict, plan)


def _types(cells: list[Any]) -> set[type]:
    if cells and countOf(map(type, cells), type(cells[0])) == len(cells):
        return {type(cells[0])}
    return set(map(type, cells))


def _columns(rows: list[Any], cells: list[Any]) -> list[tuple[Any, list[Any], set[type]]] | None:
    """For rows of one width: each key or index, with its cells and their types.

    None if dicts differ in a key that holds no scalar.
    """
    first, columns, is_dict = rows[0], [], type(rows[0]) is dict
    for index, place in enumerate(first if is_dict else range(len(first))):
        types = _types(column := cells[index :: len(first)])
        if is_dict and not types <= _SCALARS:
            by_key = map(dict.get, rows, repeat(place), repeat(object()))
            if not all(map(is_, by_key, column)):
                return None
        columns.append((place, column, types))
    return columns


def _in_utc(times: list[datetime]) -> bool:
    zones = map(attrgetter("tzinfo"), times)
    return all(map(is_, zones, repeat(UTC))) and not any(map(attrgetter("fold"), times))


def _size_of_scalars(cells: list[Any], types: set[type]) -> int:
    """The length of text is exact. What each object adds to that is taken from a sample."""
    sample = cells[:: len(cells) // _SAMPLES + 1]
    size = sum(map(_fixed_size, sample)) * len(cells) // max(len(sample), 1)
    if types.isdisjoint(_TEXT):
        return size
    texts = cells if types <= _TEXT else [cell for cell in cells if type(cell) in _TEXT]
    wide = any(type(cell) is str and not cell.isascii() for cell in sample)
    return size + sum(map(len, texts)) * (2 if wide else 1)


def _fixed_size(cell: Any) -> int:
    cls = type(cell)
    if cls is int:
        return 0 if -5 <= cell <= 256 else INT
    return 0 if cell is None or cls is bool else FLOAT if cls is float else STR

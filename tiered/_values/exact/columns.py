"""The walk for long lists and dicts: a column of like cells at a time, by loops that run in C.

It does not look for an int beyond 64 bits or a lone surrogate. msgspec raises on those, and the
value is then walked item by item.
"""

from collections import deque
from datetime import UTC, datetime
from gc import get_referents
from itertools import chain, islice, repeat
from operator import attrgetter, countOf, is_, setitem
from sys import getsizeof
from types import NoneType
from typing import Any

from tiered._values.exact.copying import FLAT_LIST, SHARE, Plan, container_plan, each_plan
from tiered._values.exact.walk import Trail, Walk, enter, kind_plan, own_size
from tiered._values.kind import Kind, extensions
from tiered._values.limits import MAX_MEMORY, too_large
from tiered._values.memory import FLOAT, INT, LIST, LONGEST_NAME, POINTER, STR, footprint
from tiered._values.refusal import Refusal, key_step

_LONG = 24  # With fewer cells, a walk item by item is quicker.
_WIDEST_ROW = 64
_DEEPEST = 20  # Below this, only a walk item by item would notice a cycle.
_SAMPLES = 8
_DICT_ENTRY = 36  # bytes
_SMALLEST = getsizeof(())
_TEXT = frozenset({str, bytes})
_SCALARS = frozenset({str, int, float, bool, bytes, NoneType})

# The cells' wire forms, which are the same list if none differs, and one plan for them all.
Column = tuple[list[Any], Plan]
Place = tuple[Any, list[Any], set[type]]  # a key or an index, its cells, and their types


class ColumnWalk(Walk):
    def _list(
        self, items: list[Any], owner: Any, trail: Trail, kind: Kind | None
    ) -> tuple[Any, Plan]:
        if len(items) < _LONG or len(trail) > _DEEPEST:
            return Walk._list(self, items, owner, trail, kind)
        if _has_few_mutable(items, types := _types(items)):
            return Walk._list(self, items, owner, trail, kind)
        self._weigh(LIST + POINTER * len(items))
        wires, plan = self._column(items, enter(owner, trail), types)
        return wires, each_plan(plan, is_dict=False)

    def _dict(
        self, mapping: dict[Any, Any], owner: Any, trail: Trail, kind: Kind | None
    ) -> tuple[Any, Plan]:
        if len(mapping) <= _WIDEST_ROW or len(trail) > _DEEPEST:
            return Walk._dict(self, mapping, owner, trail, kind)
        values = list(mapping.values())
        if _has_few_mutable(values, types := _types(values)):
            return Walk._dict(self, mapping, owner, trail, kind)
        self._weigh(getsizeof(mapping))
        wires, plan = self._column(values, enter(owner, trail), types)
        if wires is not values:
            mapping = dict(zip(mapping, wires, strict=True))
        return self._with_other_keys(mapping, each_plan(plan, is_dict=True), owner, trail)

    def _column(self, cells: list[Any], trail: Trail, types: set[type]) -> Column:
        if types <= _SCALARS or (types == {datetime} and _in_utc(cells)):
            self._weigh(_size_of_scalars(cells, types))
            return cells, SHARE
        column = None
        if len(cells) >= _LONG and len(trail) <= _DEEPEST:
            cls = type(cells[0])
            if len(types) > 1:
                column = self._by_type(cells, trail, types)
            elif cls is dict or cls is list:
                column = self._rows(cells, cells, trail)
            elif cls in self._kinds:
                column = self._instances(cells, trail, *self._kinds[cls])
        return column or self._one_by_one(cells, trail)

    def _one_by_one(self, cells: list[Any], trail: Trail) -> Column:
        try:
            wires, plans = zip(*map(self.visit, cells, repeat(trail)), strict=True)
        except Refusal as refusal:
            refusal.steps.append("[...]")
            raise
        plan = plans[0] if plans.count(plans[0]) == len(plans) else None
        return cells if all(map(is_, wires, cells)) else list(wires), plan

    def _by_type(self, cells: list[Any], trail: Trail, types: set[type]) -> Column:
        groups: dict[type, list[Any]] = {cls: [] for cls in types}
        deque(map(list.append, map(groups.__getitem__, map(type, cells)), cells), 0)
        columns = {cls: self._column(group, trail, {cls}) for cls, group in groups.items()}
        if any(columns[cls][0] is not group for cls, group in groups.items()):
            rest = {cls: iter(wires) for cls, (wires, _) in columns.items()}
            cells = list(map(next, map(rest.__getitem__, map(type, cells))))
        return cells, SHARE if all(plan == SHARE for _, plan in columns.values()) else None

    def _instances(self, cells: list[Any], trail: Trail, number: int, kind: Kind) -> Column | None:
        if self.size + _SMALLEST * len(cells) > MAX_MEMORY:  # Before millions are split in vain.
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
        return extensions(number, wires), kind_plan(number, kind, plan)

    def _rows(self, rows: list[Any], owners: list[Any], trail: Trail) -> Column | None:
        """For dicts, or lists. None if they need a walk item by item."""
        first, is_dict, size = rows[0], type(rows[0]) is dict, self.size
        regular = len(first) <= _WIDEST_ROW and countOf(map(len, rows), len(first)) == len(rows)
        count = len(first) * len(rows) if regular else sum(map(len, rows))
        if regular:
            self._weigh(getsizeof(first) * len(rows))
        else:
            self._weigh(LIST * len(rows) + count * (_DICT_ENTRY if is_dict else POINTER))
        cells = _values(rows, count) if is_dict else list(chain.from_iterable(rows))
        if cells is not None:
            if is_dict:
                self._weigh(sum(len(key) for key in first if len(key) > LONGEST_NAME) * len(rows))
            places = _by_place(rows, cells) if regular else None
            types = _types(cells) if places is None else set().union(*(t for *_, t in places))
            # Rows that appear twice may lead to a cycle, or multiply at each level. At the top,
            # where the check costs most, it is left to the level below.
            if types <= _SCALARS or len(trail) == 1 or len(set(map(id, owners))) == len(owners):
                inner = (*trail, 0)
                if places is None:
                    return self._ragged(rows, cells, inner, types)
                return self._table(rows, places, inner)
        self.size = size
        return None

    def _table(self, rows: list[Any], places: list[Place], trail: Trail) -> Column:
        wires, mutable = rows, {}
        for place, cells, types in places:
            try:
                changed, plan = self._column(cells, trail, types)
            except Refusal as refusal:
                refusal.steps.append(key_step(place))
                raise
            if changed is not cells:
                wires = list(map(type(rows[0]).copy, rows)) if wires is rows else wires
                deque(map(setitem, wires, repeat(place), changed), 0)
            if plan != SHARE:
                mutable[place] = plan
        return wires, container_plan(type(rows[0]) is dict, len(places), mutable)

    def _ragged(self, rows: list[Any], cells: list[Any], trail: Trail, types: set[type]) -> Column:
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
        return rows, each_plan(plan, is_dict=is_dict)

    def _weigh(self, size: int) -> None:
        self.size += size
        if self.size > MAX_MEMORY:
            raise too_large()


def _types(cells: list[Any]) -> set[type]:
    if cells and countOf(map(type, cells), type(cells[0])) == len(cells):
        return {type(cells[0])}
    return set(map(type, cells))


def _has_few_mutable(cells: list[Any], types: set[type]) -> bool:
    """Whether most are scalars. A walk item by item then gives a plan with quicker copies."""
    if len(types) == 1 or types <= _SCALARS:
        return False
    return countOf(map(_SCALARS.__contains__, map(type, cells)), False) <= _LONG


def _values(rows: list[dict[Any, Any]], count: int) -> list[Any] | None:
    """Those of all the dicts, row by row. None unless each key is exactly a str."""
    # gc lists a dict's keys beside its values, unless every key is exactly a str.
    if len(values := get_referents(*rows)) == count:
        return values
    if _types(list(chain.from_iterable(rows))) == {str}:
        return list(chain.from_iterable(map(dict.values, rows)))
    return None


def _by_place(rows: list[Any], cells: list[Any]) -> list[Place] | None:
    """The columns of rows of one width. None if dicts differ in a key that holds no scalar."""
    first, places = rows[0], []
    is_dict = type(first) is dict
    for index, place in enumerate(first if is_dict else range(len(first))):
        column = cells[index :: len(first)]
        types = _types(column)
        if is_dict and not types <= _SCALARS:
            by_key = map(dict.get, rows, repeat(place), repeat(object()))
            if not all(map(is_, by_key, column)):
                return None
        places.append((place, column, types))
    return places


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

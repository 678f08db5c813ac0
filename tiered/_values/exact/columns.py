"""Long lists of scalars or of like rows, checked a column at a time by loops that run in C."""

from itertools import chain, repeat
from sys import getsizeof
from types import NoneType
from typing import Any

from tiered._values.exact.copying import EACH_ITEM, FLAT_DICT, FLAT_LIST, Plan
from tiered._values.limits import MAX_BYTES, MAX_MEMORY, too_large
from tiered._values.memory import dict_size

WORTH_TRYING = 24
STR_SIZE = getsizeof("")
LEAST_INT, MOST_INT = -(1 << 63), (1 << 64) - 1
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_LEAST_CONTAINER = getsizeof(())


def _refuse_if_too_long(items: list[Any]) -> None:
    """Spares a walk of millions of members that cannot fit, however small each is."""
    room = MAX_MEMORY - 8 * len(items)
    if room < 0 or (
        _LEAST_CONTAINER * len(items) > room
        and _LEAST_CONTAINER * sum(map(_CONTAINERS.__contains__, map(type, items))) > room
    ):
        raise too_large()


def is_name(key: Any) -> bool:
    """Whether msgspec shares this key among the dicts that it decodes."""
    return type(key) is str and len(key) <= 32 and key.isascii()


def survey(items: list[Any]) -> tuple[int, Plan] | None:
    """The members' memory and the list's plan, or None if they need a closer look."""
    _refuse_if_too_long(items)
    is_table = type(items[0]) is dict
    size = _table(items) if is_table else _column(items)
    if size is None:
        return None
    return size, (EACH_ITEM, FLAT_DICT) if is_table else FLAT_LIST


def _table(rows: list[Any]) -> int | None:
    first = rows[0]
    width = len(first)
    if width > 100 or not all(map(is_name, first)):
        return None
    if not set(map(type, first.values())) <= {str, int, float, bool, NoneType}:
        return None
    if set(map(type, rows)) != {dict} or set(map(len, rows)) != {width}:
        return None
    size = dict_size(width) * len(rows)
    if size > MAX_MEMORY:
        raise too_large()
    keys = list(chain.from_iterable(rows))
    if set(map(type, keys)) != {str} or keys != keys[:width] * len(rows):
        return None
    cells = list(chain.from_iterable(map(dict.values, rows)))
    for start in range(width):
        column = _column(cells[start::width])
        if column is None:
            return None
        size += column
    return size


def _column(cells: list[Any]) -> int | None:
    types = set(map(type, cells))
    if types <= {bool, NoneType}:
        return 0
    if NoneType in types:
        types.remove(NoneType)
        cells = [cell for cell in cells if cell is not None]
    if types == {float}:
        return 24 * len(cells)
    # Small integers and one-letter strings exist once. A sample tells their share.
    sample = cells[:: len(cells) // 16 | 1]
    if types == {int} and min(cells) >= LEAST_INT and max(cells) <= MOST_INT:
        return 32 * len(cells) * sum([not -5 <= cell <= 256 for cell in sample]) // len(sample)
    if types == {str} and all(map(str.isascii, cells)):
        shells = STR_SIZE * len(cells) * sum([len(cell) > 1 for cell in sample]) // len(sample)
        return shells + sum(map(len, cells))
    if types == {str} and sum(map(len, cells)) <= MAX_BYTES:
        try:
            "".join(cells).encode()
        except UnicodeEncodeError:  # a lone surrogate
            return None
        # New strings, since these may have a UTF-8 form cached.
        return sum(map(str.__sizeof__, map(str.__add__, cells, repeat(" "))))
    return None

"""How much memory any object takes. The exact format weighs its own values as it walks them."""

from enum import Enum
from gc import get_referents
from sys import getsizeof
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

_PROGRAM_WIDE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, Enum)
# The modules whose objects would lead from an ORM row to the whole schema.
_SCHEMA = (
    "sqlalchemy.engine.cursor",
    "sqlalchemy.orm.attributes",
    "sqlalchemy.orm.path_registry",
    "sqlalchemy.orm.strategy_options",
    "sqlalchemy.sql.",
)
_PLAIN = frozenset({list, tuple, set, frozenset, bytes, str})
# In bytes: an empty str, and what a container adds to its `__sizeof__`.
STR, GC = getsizeof(""), getsizeof([]) - [].__sizeof__()
INT, FLOAT = 32, 24
_LONG_TEXT = 256  # from here on, it is worth asking whether a str was counted already
MOST_NAMES = 128  # Up to here a dict's str keys count as field names, which all dicts share.
LONGEST_NAME = 32
_MOST_OBJECTS = 1_000_000


def footprint(value: Any) -> int:
    """Any object with all that it refers to, less what belongs to the program as a whole."""
    size = 0
    seen: set[int] = set()
    waiting = [value]
    for item in waiting:
        cls = type(item)
        if cls is str and (length := len(item)) < _LONG_TEXT:
            if length > 1:  # shorter ones exist once, as do small integers
                size += STR + length if item.isascii() else item.__sizeof__()
        elif cls is int:
            if item > 256 or item < -5:
                size += item.__sizeof__()
        elif cls is float:
            size += FLOAT
        elif item is None or cls is bool or (identity := id(item)) in seen:
            continue
        elif len(seen) > _MOST_OBJECTS:
            break
        elif cls is dict:
            seen.add(identity)
            size += item.__sizeof__() + GC
            waiting += item.values()
            keys = [*item]  # a copy, since another thread may be editing it
            for key in keys:
                if type(key) is not str or len(key) > LONGEST_NAME or len(keys) > MOST_NAMES:
                    waiting.append(key)
        elif cls in _PLAIN:
            seen.add(identity)
            size += getsizeof(item)
            waiting += get_referents(item)
        elif not (issubclass(cls, _PROGRAM_WIDE) or str(cls.__module__).startswith(_SCHEMA)):
            seen.add(identity)
            if id(cls) not in seen:  # what its class holds, such as a mapper, is not its own
                seen.update(map(id, vars(cls).values()), [id(cls)])
            # pandas adds in its arrays, which are met in their turn.
            size += object.__sizeof__(item) if hasattr(cls, "memory_usage") else getsizeof(item, 0)
            waiting += _hidden_in(item) if cls.__name__ == "ndarray" else get_referents(item)
    return size


def _hidden_in(array: Any) -> list[Any]:
    """What an array refers to, which `get_referents` does not list."""
    if array.base is not None:
        return [array.base]
    return list(array.flat) if array.dtype == object else []

"""How much memory objects take."""

import gc
import sys
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, Enum)
_MOST_OBJECTS = 1_000_000
_EMPTY_DICT = sys.getsizeof({})


def dict_size(length: int, entry: int = 16) -> int:
    """A dict that grew to this length. An entry takes 16 bytes with str keys, else 24."""
    if not length:
        return _EMPTY_DICT
    slots = max(8, 1 << ((3 * length + 1) // 2 - 1).bit_length())
    index = 1 if slots <= 128 else 2 if slots <= 32768 else 4
    return _EMPTY_DICT + 32 + slots * index + slots * 2 // 3 * entry


def footprint(value: object) -> int:
    """Any object with all that it refers to, less what belongs to the program as a whole."""
    seen = {id(None), id(True), id(False)}
    classes = {str, int, float, bytes, dict, list, tuple}
    waiting = [value]
    size = 0
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.pop()
        cls = type(item)
        if id(item) in seen or issubclass(cls, _SHARED):
            continue
        seen.add(id(item))
        if cls not in classes:
            # An ORM row points at its class's mapper, and through that at the whole schema.
            classes.add(cls)
            seen.update(map(id, vars(cls).values()))
        size += sys.getsizeof(item, 0)
        waiting += gc.get_referents(item)
        if type(item) is dict and len(item) > 32:
            waiting += item  # the collector skips str keys; those of a small dict are shared
    return size

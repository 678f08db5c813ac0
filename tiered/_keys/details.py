"""What a function can see of a value beyond its key's text, such as the order of a set.

A text has to be the same for all equal values, or an invalidation would miss some of them. So these
*details* go into the name of the entry instead. A value that is represented in the usual way has
none. docs/keys.md lists what is not counted.
"""

import functools
import gc
import math
import operator
import os
import struct
import typing
from enum import Enum
from types import GenericAlias, MappingProxyType, UnionType
from typing import Any

from tiered._base.modules import loaded

_USUAL_NAN = struct.pack(">d", math.nan)


def details_of(value: Any) -> Any:
    """A value that `exact.py` can spell, or a false one."""
    kind = type(value)
    if kind is set or kind is frozenset:
        return _order(list(value))
    if isinstance(value, float):
        return value != value and (bits := struct.pack(">d", value)) != _USUAL_NAN and bits
    if kind is complex:
        return value != value and (value.real, value.imag)
    if kind is GenericAlias or kind is UnionType:
        return getattr(value, "__unpacked__", False)
    if kind is MappingProxyType:  # Of a `Counter`, it answers for any key.
        return [each for each in gc.get_referents(value) if type(each) is not dict]
    library = kind.__module__.partition(".")[0]
    if library == "typing":  # `List[int]` for `list[int]`.
        return typing.get_origin(value) and repr(value)
    if library == "numpy" and kind.__name__ == "ndarray":
        flags, metadata = value.flags, value.dtype.metadata
        usual = flags.c_contiguous and flags.writeable and not metadata
        return not usual and (value.strides, flags.writeable, metadata)
    if library == "polars" and hasattr(kind, "n_chunks"):
        columns = value.get_columns() if hasattr(kind, "get_columns") else [value]
        found = [(each.n_chunks(), each.flags) for each in columns]
        return any(chunks > 1 or any(flags.values()) for chunks, flags in found) and found
    return library == "pandas" and _pandas(value)


@functools.lru_cache(maxsize=512)
def class_mark(kind: Any) -> str:
    """What tells a class from others of its name, such as those of one factory."""
    names = kind.__members__ if issubclass(kind, Enum) else getattr(kind, "_fields", None)
    if names and issubclass(kind, Enum | tuple):
        return "" if loaded(kind.__module__, kind.__qualname__) is kind else repr([*names])
    return os.urandom(16).hex() if "<locals>" in kind.__qualname__ else ""


def _order(members: list[Any]) -> list[Any] | None:
    """Ascending numbers or strings are the usual order. Strings have another in each process."""
    comparable = set(map(type, members)) in ({int}, {str})
    usual = len(members) < 2 or (comparable and all(map(operator.lt, members, members[1:])))
    return None if usual else members


def _pandas(value: Any) -> Any:
    kind = type(value)
    if hasattr(kind, "iloc"):
        found = [not value.flags.allows_duplicate_labels, *map(_pandas, value.axes)]
        for _, column in value.items() if value.ndim == 2 else [(None, value)]:
            if type(column.dtype).__module__.startswith("numpy"):
                cells = column.to_numpy()
                found.append(not cells.flags.c_contiguous and cells.strides)
        return any(found) and found
    if kind.__name__ == "RangeIndex":
        return (value.start, value.stop, value.step) != (0, len(value), 1) and repr(value)
    if kind.__name__ == "MultiIndex":  # Its levels may hold labels that are not in use.
        return list(value.levels)
    if kind.__name__ == "Index":
        return value.dtype == "int64" and "no range"
    return kind.__name__ in ("Timestamp", "Timedelta") and value.unit != "us" and value.unit

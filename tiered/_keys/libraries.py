"""What tells apart the arguments of numpy, pandas, polars and protobuf. No library is imported.

Each reader gives simpler values for `Exact` to spell. They do not depend on how the argument
lies in memory, so that an equal one invalidates its entry. See `details.py` for that.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

import msgspec

from tiered._base.secrets import Secret
from tiered._keys.equality import is_numpy_scalar

Parts = Callable[[Any], Iterable[Any]]

_PANDAS_SCALARS = frozenset({"NAType", "NaTType", "Period", "Interval", "Timedelta"})
_PACKED = frozenset({str, bytes, int, float, bool, NoneType})


def parts_of(kind: type) -> Parts | None:
    """None for a class of no such library."""
    library, name = kind.__module__.partition(".")[0], kind.__name__
    if kind.__module__ == "numpy" and (name == "ndarray" or is_numpy_scalar(kind)):
        return _array
    if kind.__module__ == "numpy.dtypes" or (library == "pandas" and name in _PANDAS_SCALARS):
        return lambda value: (repr(value),)
    message = getattr(sys.modules.get("google.protobuf.message"), "Message", None)
    read: Parts
    if message in kind.__mro__:
        read = _protobuf
    elif library == "pandas" and name.endswith(("DataFrame", "Series", "Index")):
        read = _pandas
    elif library == "polars" and name in ("DataFrame", "Series"):
        read = _polars
    else:
        return None
    # Any column or field may hold a password, so the key gets only a digest.
    return lambda value: (Secret(read(value)),)


def _array(array: Any) -> tuple[Any, ...]:
    # The bytes of an array of objects are their addresses.
    return (
        str(array.dtype),
        array.shape,
        array.tolist() if array.dtype.hasobject else array.tobytes(),
    )


def _cells(cells: list[Any]) -> Any:
    """Scalars are packed, which is many times quicker than spelling each."""
    if _PACKED.issuperset(map(type, cells)):
        with contextlib.suppress(OverflowError, UnicodeEncodeError):
            return msgspec.msgpack.encode(cells)
    return cells


def _pandas(table: Any) -> list[Any]:
    if table.ndim == 2:
        columns = [_column(column) for _, column in table.items()]
        return [columns, _pandas(table.columns), _pandas(table.index), table.attrs]
    if hasattr(type(table), "iloc"):
        return [_column(table), table.name, _pandas(table.index), table.attrs]
    levels = [_column(table.get_level_values(level)) for level in range(table.nlevels)]
    return [levels, list(table.names), repr(getattr(table, "freq", None))]


def _column(column: Any) -> list[Any]:
    """Of a series or an index."""
    dtype, cells = column.dtype, column.array
    if dtype.name == "category":
        return [_array(cells.codes), _pandas(dtype.categories), dtype.ordered]
    if hasattr(cells, "asi8"):  # Times, spans and periods.
        return [repr(dtype), _array(cells.asi8)]
    gaps = None
    if type(dtype).__module__.partition(".")[0] != "numpy":
        gaps = cells.isna()
        cells = cells[~gaps]
    cells = sys.modules["numpy"].asarray(cells)
    return [repr(dtype), gaps, _cells(cells.tolist()) if cells.dtype.hasobject else _array(cells)]


def _polars(table: Any) -> list[Any]:
    if hasattr(table, "get_columns"):
        return [table.height, *map(_polars, table.get_columns())]
    dtype = str(table.dtype)
    # Python's times have no nanoseconds, and a category's number differs between processes.
    if "Categorical" not in dtype:
        table = table.to_physical()
    elif "'ns'" in dtype or "Time" in dtype:
        raise TypeError("a column that nests categories with nanoseconds cannot be read exactly")
    return [table.name, dtype, _cells(table.to_list())]


def _protobuf(message: Any) -> list[Any]:
    return [message.DESCRIPTOR.full_name, message.SerializePartialToString(deterministic=True)]

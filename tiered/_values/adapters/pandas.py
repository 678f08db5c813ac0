"""Frames, series and indexes, as the numpy arrays that they are made of."""

from collections.abc import Callable
from copy import deepcopy
from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd
from pandas import arrays
from pandas.tseries.frequencies import to_offset

from tiered._values import registry
from tiered._values.adapters.numpy import mutable
from tiered._values.kind import Copy, Kind, atom
from tiered._values.refusal import Refusal

_MOST_BLOCKS = 50  # pandas warns of a frame that grows past 100.
# From pandas 3 on. It makes a frame several times quicker than the constructor.
_from_blocks = getattr(getattr(pd.api, "internals", None), "create_dataframe_from_blocks", None)


def _cells(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _array(cells: Any) -> Any:
    """Only an array: pandas would expand a `range` in a forged entry, however long."""
    if not isinstance(cells, np.ndarray | pd.api.extensions.ExtensionArray):
        raise TypeError
    return cells


def _series(cells: Any) -> Any:
    return pd.Series(_array(cells), dtype=cells.dtype, copy=False)


def _frequency(offset: Any) -> str | None:
    if offset is not None and to_offset(offset.freqstr) != offset:
        raise Refusal("has a frequency of your own")
    return None if offset is None else offset.freqstr


def _in_utc(times: Any) -> Any:
    return times if times.tz is None else times.tz_convert(None)


def _in_zone(times: Any, zone: Any) -> Any:
    if zone is None:
        return times
    if not isinstance(zone, tzinfo):  # a str could name any file
        raise TypeError
    return times.tz_localize("UTC").tz_convert(zone)


def _with_metadata(table: Any, attrs: Any, unique: bool) -> Any:
    if attrs:
        table.attrs = dict.copy(attrs)
    table.flags.allows_duplicate_labels = unique
    return table


def _metadata(table: Any) -> list[Any]:
    return [table.index, table.attrs, table.flags.allows_duplicate_labels]


def _split_frame(frame: Any) -> list[Any]:
    dtypes = set(frame.dtypes.tolist())
    if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
        return [frame.to_numpy(), frame.columns, *_metadata(frame)]
    return [[_cells(column) for _, column in frame.items()], frame.columns, *_metadata(frame)]


def _build_frame(cells: Any, columns: Any, index: Any, *metadata: Any) -> Any:
    if not (isinstance(columns, pd.Index) and isinstance(index, pd.Index)):
        raise TypeError
    if type(cells) is not list:
        frame = pd.DataFrame(_array(cells), index, columns, cells.dtype, copy=False)
    elif _from_blocks and 0 < len(cells) <= _MOST_BLOCKS:
        if len(cells) != len(columns) or any(_array(each).shape != index.shape for each in cells):
            raise ValueError
        places = np.arange(len(cells)).reshape(-1, 1)
        frame = _from_blocks([*zip(map(_block, cells), places, strict=True)], index, columns)
    else:
        frame = pd.DataFrame(dict(enumerate(map(_series, cells))), range(len(index)))
        frame.index, frame.columns = index, columns
    return _with_metadata(frame, *metadata)


def _block(cells: Any) -> Any:
    is_2d = isinstance(cells, np.ndarray | arrays.DatetimeArray | arrays.PeriodArray)
    return cells.reshape(1, -1) if is_2d else cells


def _build_series(cells: Any, name: Any, index: Any, *metadata: Any) -> Any:
    if not isinstance(index, pd.Index):
        raise TypeError
    return _with_metadata(pd.Series(_array(cells), index, cells.dtype, name, copy=False), *metadata)


def _index(cells: Any, name: Any) -> Any:
    return pd.Index(_array(cells), dtype=cells.dtype, name=name, tupleize_cols=False)


def _index_with_frequency(cls: Any) -> Kind:
    return _kind(
        cls,
        lambda index: [_cells(index), index.name, _frequency(index.freq)],
        lambda cells, name, freq: cls(_array(cells), name=name, freq=freq),
    )


def _masked(cls: Any) -> Kind:
    return _kind(
        cls,
        lambda a: [a.to_numpy(a.dtype.numpy_dtype, na_value=0), a.isna()],
        lambda data, mask: cls(_array(data), mask),
    )


def _text(cls: Any) -> Kind:
    def build(cells: Any, storage: str, missing: Any) -> Any:
        dtype = pd.StringDtype(storage) if missing is pd.NA else pd.StringDtype(storage, missing)
        return pd.array(_array(cells), dtype, copy=False)

    def split(texts: Any) -> list[Any]:
        missing = texts.dtype.na_value
        cells = texts.to_numpy(object, na_value=None) if missing is pd.NA else np.asarray(texts)
        return [cells, texts.dtype.storage, missing]

    return _kind(cls, split, build)


def _copy(value: Any) -> Any:
    """pandas' own copies share their labels and categories, which can be edited in place."""
    cls = type(value)
    if cls is pd.RangeIndex:
        return cls.from_range(range(value.start, value.stop, value.step), value.name)
    if cls is pd.MultiIndex:
        levels, codes = [*map(_copy, value.levels)], [*map(np.array, value.codes)]
        return cls(levels, codes, names=value.names, verify_integrity=False)
    if cls is pd.Categorical:
        return cls.from_codes(np.array(value.codes), _copy(value.categories), value.ordered)
    if cls is pd.CategoricalIndex:
        return cls(_copy(value.array), name=value.name)
    if cls is not pd.DataFrame and cls is not pd.Series:
        return value.copy(deep=True) if isinstance(value, pd.Index) else value.copy()
    if cls is pd.DataFrame:
        twin = value.copy()
        twin.columns = _copy(value.columns)
        for place, dtype in enumerate(value.dtypes.tolist()):
            if type(dtype) is pd.CategoricalDtype:
                twin.isetitem(place, _copy(value.iloc[:, place].array))
    elif type(value.dtype) is pd.CategoricalDtype:
        twin = cls(_copy(value.array), name=value.name, copy=False).__finalize__(value)
    else:
        twin = value.copy()
    twin.index = _copy(value.index)
    if value.attrs:
        twin.attrs = deepcopy(value.attrs)
    return twin


def _kind(cls: Any, split: Copy, build: Callable[..., Any]) -> Kind:
    return mutable(cls, split, lambda parts: build(*list.copy(parts)), _copy)


def _scalar(cls: Any, split: Copy, build: Callable[..., Any]) -> Kind:
    return atom(cls, split, lambda parts: build(*list.copy(parts)))


_PLAIN_INDEXES = pd.Index, pd.CategoricalIndex, pd.PeriodIndex, pd.IntervalIndex
registry.add(
    _kind(pd.DataFrame, _split_frame, _build_frame),
    _kind(
        pd.Series,
        lambda series: [_cells(series), series.name, *_metadata(series)],
        _build_series,
    ),
    *(_kind(cls, lambda index: [_cells(index), index.name], _index) for cls in _PLAIN_INDEXES),
    *map(_index_with_frequency, (pd.DatetimeIndex, pd.TimedeltaIndex)),
    _kind(
        pd.RangeIndex,
        lambda index: [range(index.start, index.stop, index.step), index.name],
        pd.RangeIndex.from_range,
    ),
    _kind(
        pd.MultiIndex,
        lambda index: [[*index.levels], [*map(np.asarray, index.codes)], [*index.names]],
        lambda levels, codes, names: pd.MultiIndex(
            [*map(pd.Index.view, levels)], [*map(_array, codes)], names=list.copy(names)
        ),
    ),
    *map(_masked, (arrays.IntegerArray, arrays.FloatingArray, arrays.BooleanArray)),
    *map(_text, (arrays.StringArray, arrays.ArrowStringArray)),
    _kind(
        pd.Categorical,
        lambda a: [a.codes, a.categories, a.ordered],
        lambda codes, *dtype: pd.Categorical.from_codes(_array(codes), *dtype),
    ),
    _kind(
        arrays.DatetimeArray,
        lambda a: [_in_utc(a).to_numpy(), a.tz],
        lambda cells, zone: _in_zone(pd.array(_array(cells)), zone),
    ),
    _kind(
        arrays.PeriodArray,
        lambda a: [a.asi8, a.freqstr],
        lambda cells, freq: arrays.PeriodArray(_array(cells), pd.PeriodDtype(freq)),
    ),
    _kind(
        arrays.IntervalArray,
        lambda a: [_cells(a.left), _cells(a.right), a.closed],
        lambda left, right, closed: arrays.IntervalArray.from_arrays(
            _array(left), _array(right), closed
        ),
    ),
    _scalar(
        pd.Timestamp,
        lambda time: [time.asm8, time.tz],
        lambda instant, zone: _in_zone(pd.Timestamp(instant), zone),
    ),
    _scalar(pd.Timedelta, lambda span: [span.asm8], pd.Timedelta),
    _scalar(pd.Period, lambda p: [p.ordinal, p.freqstr], lambda n, f: pd.Period(ordinal=n, freq=f)),
    _scalar(pd.Interval, lambda span: [span.left, span.right, span.closed], pd.Interval),
    _scalar(type(pd.NaT), lambda _: [], lambda: pd.NaT),
    _scalar(type(pd.NA), lambda _: [], lambda: pd.NA),
)

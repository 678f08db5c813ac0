"""Arrays and scalars, as their bytes. An array of objects goes cell by cell."""

from copy import deepcopy
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from tiered._values import registry
from tiered._values.kind import Cells, Copy, Kind, atom
from tiered._values.limits import LARGE
from tiered._values.refusal import Refusal

_STRINGS = "T"  # numpy 2's text of any length


def _split_dtype(dtype: Any) -> Any:
    parts: Any = _STRINGS if dtype.kind == _STRINGS else dtype_to_descr(dtype)
    if dtype.metadata or (dtype.names and dtype.hasobject) or descr_to_dtype(parts) != dtype:
        raise Refusal("has a dtype that cannot be stored")
    return parts


def _split(array: Any) -> list[Any]:
    turned = array.flags.fnc  # Fortran's order is kept, as that of the transpose
    if turned:
        array = array.T
    if array.dtype.hasobject:
        cells = Cells(array.ravel().tolist())
    elif array.nbytes < LARGE:
        cells = array.tobytes()
    else:
        cells = Cells(array.ravel().view(np.uint8).data)
    return [_split_dtype(array.dtype), list(array.shape), turned, cells]


def _build(parts: list[Any]) -> Any:
    descr, shape, turned, cells = parts
    dtype = descr_to_dtype(descr)
    if type(cells) is not list:
        # `frombuffer` refuses a dtype of objects, so forged bytes cannot become pointers. The copy
        # is a bytearray because numpy would allocate huge pages, which are slow to clear.
        flat = np.frombuffer(bytearray(memoryview(cells)), dtype)
    elif dtype.kind == "O":
        flat = np.fromiter(cells, object, len(cells))
    else:
        flat = np.array(list(map(str.__str__, cells)), _STRINGS)
    array = flat.reshape(list.copy(shape))
    return array.T if turned else array


def _copy(array: Any) -> Any:
    twin = np.ndarray.__copy__(array)
    # The fields of a dtype can be renamed in place.
    return twin.view(deepcopy(array.dtype)) if array.dtype.names else twin


def _scalar(cls: Any) -> Kind | None:
    def build(parts: list[Any]) -> Any:
        (value,) = np.frombuffer(parts[1], str.__str__(parts[0]))
        return cls(value)

    if cls.__module__ != "numpy" or issubclass(cls, np.flexible):
        return None
    return atom(cls, lambda value: [value.dtype.str, value.tobytes()], build)


def mutable(cls: Any, split: Copy, build: Copy, copy: Copy) -> Kind:
    """A class with a quick copy of its own, which is used unless it has mutable cells."""
    return Kind(cls, split, build, atom=True, copier=lambda _: copy)


_DTYPE = atom(np.dtype, _split_dtype, descr_to_dtype)
registry.add_family(np.dtype, lambda _: _DTYPE)
registry.add_family(np.generic, _scalar)
registry.add(
    mutable(np.ndarray, _split, _build, _copy),
    mutable(type(np.dtype("V")), _split_dtype, descr_to_dtype, deepcopy),
    atom(np.str_, str.__str__, lambda text: np.str_(str.__str__(text))),
    atom(np.bytes_, bytes.__bytes__, lambda data: np.bytes_(bytes.__bytes__(data))),
)

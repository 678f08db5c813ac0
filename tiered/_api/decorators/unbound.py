"""Lets CPython call a descriptor as it calls a function in a class: with no bound object.

For a type with `Py_TPFLAGS_METHOD_DESCRIPTOR` (PEP 590), `shop.price(7)` becomes `price(shop, 7)`,
and `__get__` runs only for other uses, such as `shop.price.invalidate`. A class statement cannot
set that flag, so the type is made through the C API's stable ABI.
"""

import functools
from typing import Any

_METHOD_DESCRIPTOR = 1 << 17
_DESCR_GET = 54  # The number of the slot for `__get__`.


@functools.cache
def called_unbound(base: Any) -> Any:
    """A subclass with the flag. Where Python has no C API, the class itself, which is slower."""
    try:
        import ctypes as c

        api = c.pythonapi
        get_slot = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_int)(("PyType_GetSlot", api))
        make = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.py_object)(("PyType_FromSpecWithBases", api))
    except (ImportError, AttributeError):
        return base

    class Slot(c.Structure):
        _fields_ = ("slot", c.c_int), ("function", c.c_void_p)

    class Spec(c.Structure):
        _fields_ = (
            ("name", c.c_char_p),
            ("sizes", c.c_int * 2),
            ("flags", c.c_uint),
            ("slots", c.POINTER(Slot)),
        )

    slots = (Slot * 2)(Slot(_DESCR_GET, get_slot(base, _DESCR_GET)))  # An empty one ends the list.
    kind = make(c.byref(Spec(b"tiered.Method", (0, 0), _METHOD_DESCRIPTOR, slots)), (base,))
    kind.__get__ = base.__get__  # The slot looks this up, and would otherwise find itself.
    if hasattr(api, "PyType_Freeze"):  # Since 3.14. Only then is the look-up of a method cached.
        for each in base, kind:
            c.PYFUNCTYPE(c.c_int, c.py_object)(("PyType_Freeze", api))(each)
    return kind

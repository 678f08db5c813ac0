"""A digest of what a value holds, to tell whether two values are the same.

`==` will not do: a Django model compares its primary key alone, an array gives no truth value, and
NaN differs from itself. Nor will the encoded bytes, which follow the order of sets and dicts.
"""

from collections.abc import Mapping, Set
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

from xxhash import xxh3_64_digest

from tiered._base.interrupts import suppress_failure

_BY_REPR = frozenset({NoneType, bool, float, complex, str})
_BY_NAME = (type, FunctionType, BuiltinFunctionType)
# Where Django and SQLAlchemy note how a row was loaded.
_BOOKKEEPING = ("_django_version", "tiered_read", "_sa_instance_state", "_sa_adapter")


def fingerprint(value: object) -> bytes | None:
    """The same in every process. None if the value cannot be taken apart. Runs its class's code."""
    with suppress_failure():
        return _digest(value, {}, {})
    return None


def _digest(value: Any, inside: dict[int, int], done: dict[int, tuple[object, bytes]]) -> bytes:
    kind = type(value)
    if kind in _BY_REPR:
        return xxh3_64_digest(repr(value).encode())
    if kind is int:
        return xxh3_64_digest(hex(value).encode())
    if kind in (bytes, bytearray):
        return xxh3_64_digest(value, 1)
    if isinstance(value, _BY_NAME):
        return xxh3_64_digest(f"{value.__module__}.{value.__qualname__}".encode(), 2)
    if id(value) in done:
        return done[id(value)][1]
    if id(value) in inside:  # A cycle is hashed as the number of levels back.
        return xxh3_64_digest(b"%d" % (len(inside) - inside[id(value)]), 3)
    inside[id(value)] = len(inside)
    if isinstance(value, Mapping):
        parts = sorted(
            _digest(key, inside, done) + _digest(each, inside, done)
            for key, each in value.items()
            if key not in _BOOKKEEPING
        )
    elif isinstance(value, Set):
        parts = sorted(_digest(each, inside, done) for each in value)
    else:
        items = value if isinstance(value, list) or kind is tuple else _parts(value)
        parts = [_digest(each, inside, done) for each in items]
    del inside[id(value)]
    digest = xxh3_64_digest(b"".join((kind.__qualname__.encode(), *parts)), 4)
    done[id(value)] = value, digest  # With the value, so that no other gets its id.
    return digest


def _parts(value: Any) -> list[Any]:
    """What pickle would store."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]

"""Enum members and named tuples of classes that nobody declared.

They travel with a label: their class's module, name and fingerprint. A reader looks for that class
among the modules that are loaded already, and imports nothing.
"""

from enum import Enum
from typing import Any

from tiered._base.modules import loaded
from tiered._values import classes
from tiered._values.declared import Declared
from tiered._values.exact import models
from tiered._values.kind import Copy, Kind

# What the local tier holds as bytes has to stay readable after its module was reloaded.
_kinds: dict[str, Kind] = {}


def is_storable(cls: Any) -> bool:
    """Whether it is an enum or a named tuple, and its name leads back to it."""
    plain = issubclass(cls, Enum) or (classes.is_named_tuple(cls) and not cls.__dictoffset__)
    return plain and loaded(cls.__module__, cls.__qualname__) is cls


@classes.by_class
def _described(cls: Any) -> tuple[str, Kind]:
    label = f"{cls.__module__}:{cls.__qualname__}:{Declared(cls).fingerprint.hex()}"
    _kinds[label] = kind = models.kind_of(cls)
    return label, kind


def _kind_at(label: str) -> Kind:
    cls: Any = loaded(*str.split(label, ":")[:2])
    if issubclass(type(cls), type) and is_storable(cls):
        _kinds.update([_described(cls)])
    return _kinds[label]


def _split_member(member: Any) -> list[Any]:
    label, kind = _described(member.__class__)
    return [kind.split(member), label]


def _record_copier(copy_parts: Copy) -> Copy:
    new, iterate = tuple.__new__, tuple.__iter__
    return lambda record: new(type(record), copy_parts([*iterate(record), None])[:-1])


class Record:
    """Stands for every such named tuple, as `Enum` does for the enums."""


MEMBER = Kind(Enum, _split_member, lambda p: _kind_at(list.pop(p)).build(*p), True, atom=True)
RECORD = Kind(
    Record,
    lambda record: [*record, _described(record.__class__)[0]],
    lambda parts: _kind_at(list.pop(parts)).build(parts),
    frozen=True,
    copier=_record_copier,
)

"""Enum members and named tuples of classes that nobody declared.

They travel with a label: their class's module, name and fingerprint. A reader looks for that class
among the modules that are loaded already, and imports nothing.
"""

import functools
from enum import Enum
from typing import Any

from tiered._base.modules import loaded
from tiered._values import classes
from tiered._values.declared import Declared
from tiered._values.exact import models
from tiered._values.kind import Copy, Kind

# What the local tier holds as bytes has to stay readable after its module was reloaded.
_found: dict[str, Kind] = {}


class _Member:
    """Stands for every such enum."""


class _Record:
    """Stands for every such named tuple."""


def stand_in(cls: type) -> type | None:
    """The class whose kind stores this one's instances, if its label leads back to it."""
    if not (_qualifies(cls) and loaded(cls.__module__, cls.__qualname__) is cls):
        return None
    return _Member if issubclass(cls, Enum) else _Record


def _qualifies(cls: type) -> bool:
    return issubclass(cls, Enum) or (classes.is_named_tuple(cls) and not cls.__dictoffset__)


@functools.lru_cache(maxsize=512)
def _described(cls: Any) -> tuple[str, Kind]:
    label = f"{cls.__module__}:{cls.__qualname__}:{Declared(cls).fingerprint.hex()}"
    _found[label] = kind = models.kind_of(cls)
    return label, kind


def _kind_at(label: str) -> Kind:
    module, qualname, _ = str.split(label, ":")
    cls: Any = loaded(module, qualname)
    if issubclass(type(cls), type) and _qualifies(cls):
        own_label, kind = _described(cls)
        _found[own_label] = kind
    return _found[label]


def _split_member(member: Any) -> list[Any]:
    label, kind = _described(member.__class__)
    return [kind.split(member), label]


def _build_member(parts: list[Any]) -> Any:
    name, label = parts
    return _kind_at(label).build(name)


def _split_record(record: Any) -> list[Any]:
    return [*record, _described(record.__class__)[0]]


def _build_record(parts: list[Any]) -> Any:
    return _kind_at(list.pop(parts)).build(parts)


def _record_copier(copy_parts: Copy) -> Copy:
    new, iterate = tuple.__new__, tuple.__iter__
    return lambda record: new(type(record), copy_parts([*iterate(record), None])[:-1])


MEMBER = Kind(_Member, _split_member, _build_member, frozen=True, atom=True)
RECORD = Kind(_Record, _split_record, _build_record, frozen=True, copier=_record_copier)

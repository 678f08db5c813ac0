"""How a payload names a class that its reader has not declared.

A label holds a fingerprint of the class's fields, so a release in which they differ finds no
class for it. Only classes that exist already are found: nothing is imported.
"""

import dis
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from tiered._base.modules import loaded
from tiered._values import classes, registry
from tiered._values.declared import Declared
from tiered._values.refusal import Unreadable

Label = tuple[str, str, bytes]  # the module, the qualified name and the fingerprint

declared_alone = classes.by_class(Declared)
_searched: WeakValueDictionary[Label, type] = WeakValueDictionary()


def label_of(cls: type) -> Label:
    kind = registry.kind_for(cls)
    return cls.__module__, cls.__qualname__, _digest(kind.shape) if kind else _fingerprint(cls)


def _digest(shape: str) -> bytes:
    return xxhash.xxh3_64_digest(shape.encode())


@classes.by_class
def _fingerprint(cls: type) -> bytes:
    """The fields of an ordinary class are the attributes that its `__init__` sets."""
    if classes.is_model(cls):
        return declared_alone(cls).fingerprint
    if hasattr(cls, "__setstate__"):  # It restores its older states by itself.
        return b""
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in cls.__mro__)
    steps = (step for code in codes if code for step in dis.get_instructions(code))
    return _digest(str(sorted({each.argval for each in steps if each.opname == "STORE_ATTR"})))


def find(label: Label, admits: Callable[[type], bool] = lambda _: True) -> Any:
    """`admits` is asked first, since taking a fingerprint evaluates the class's annotations."""
    if label in _searched and loaded(label[0], label[1]) is None:
        named = [_searched[label]]  # a search looks at every class of the program
    else:
        named = classes.named(object, label[0], label[1])
    found = [cls for cls in named if admits(cls) and label_of(cls) == label]
    if len(found) != 1:
        raise Unreadable(
            "a class that is neither registered nor declared here, or has other fields"
        )
    _searched[label] = found[0]
    return found[0]


@classes.by_class
def leads_back(cls: type) -> bool:
    """Whether looking up the class's label gives this class, and not another of its name."""
    try:
        return find(label_of(cls)) is cls
    except Unreadable:
        return False


def build(label: Label, parts: Any) -> Any:
    """An instance of a registered class. Do not rename it: stored pickles refer to it."""
    kind = registry.kind_for(find(label))
    assert kind
    return kind.build(parts)

"""What a function can tell apart in arguments that are one key of a namespace.

Of the arguments with one text, such as 7, "7" and 7.0, only the *usual* one has no form. That is
the one of the annotated type, or else the plainest: an int, a UUID or a date before its string.
"""

from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from tiered._keys.details import class_mark, details_of
from tiered._keys.exact import whole_text
from tiered._keys.text import may_look_alike

# In place of a type, for what `key=` gives: 7, "7" and an instance of a subclass are all usual.
ANY_TYPE: Any = object()
_SIMPLE = frozenset({int, bytes, UUID, date})


def _displaces(usual: Any) -> bool:
    """Whether this annotation takes the place of the plainest type, as `str` does for "7"."""
    return (
        isinstance(usual, type)
        and issubclass(usual, str | int | UUID | date | tuple)
        and usual not in (int, bool, UUID, date, datetime, tuple)
    )


def form_of(key: Any, usual: Any) -> str:
    """Empty for the usual argument. Raises `NoIdentity` for one with state that has no text.

    `usual` is the annotated type, or None. For a tuple it has a type for each item, and the last
    one stands for any further items.
    """
    kind = type(key)
    expected = kind is usual or usual is ANY_TYPE
    if kind is str:
        form = "" if expected or not may_look_alike(key) else "str"
    elif kind in _SIMPLE:
        form = ""
    elif key is None or kind is bool:
        return ""
    elif kind is tuple:
        form = _items(key, usual)
    else:
        form = _uncommon(key, usual, expected)
        if details := details_of(key):
            form += repr(details)
        # A UUID's own slots hold only its value.
        state = getattr(key, "__dict__", 0) if isinstance(key, UUID) else object.__getstate__(key)
        if state and not isinstance(key, Enum):
            form += whole_text(key)
    return form or ("" if expected or not (usual and _displaces(usual)) else kind.__qualname__)


def _items(key: tuple[Any, ...], usual: Any) -> str:
    if not (usual and type(usual) is tuple):
        usual = (usual if usual is ANY_TYPE else None,)
    forms = [*map(form_of, key, usual + usual[-1:] * (len(key) - len(usual)))]
    return repr(forms) if any(forms) else ""


def _uncommon(key: Any, usual: Any, expected: bool) -> str:
    kind = type(key)
    if isinstance(key, tuple):
        forms = _items(key, usual)
        return "" if expected and not forms else _name(kind) + forms
    if isinstance(key, datetime):
        is_plain = kind is datetime and not key.fold and (key.tzinfo is None or key.tzinfo is UTC)
        return "" if is_plain else f"{key.isoformat()} {key!r}"
    if isinstance(key, str | int | UUID | date):
        # Markup passes for a `str`, but is not escaped as one is.
        return _name(kind) if not expected or hasattr(kind, "__html__") else ""
    if kind is memoryview:
        return f"memoryview {key.format} {key.shape} {key.strides} {key.readonly}"
    if isinstance(key, Enum) or (kind is float and not key.is_integer()):
        return ""
    name = kind.__name__ if kind in (float, Decimal, bytearray) else _name(kind)
    return name if isinstance(key, bytearray) else f"{name} {key}"


def _name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}{class_mark(kind)}"

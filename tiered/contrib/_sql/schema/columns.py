"""A column's values: as a driver or a trigger gives them, and as part of a tag."""

import re
from collections.abc import Callable
from datetime import date
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from anyascii import anyascii

_LOOSE = re.compile(r"[^a-z0-9]+")
_DOUBLED = re.compile(r"(?<=[aou])e+|(?<=s)s")


class Column(NamedTuple):
    # Both in lower case.
    table: str
    name: str
    # int, str, UUID, bool or date, whose values can be had without the ORM. None for other types.
    kind: type | None
    # For a column with a kind: turns a value of that kind into what the ORM would give.
    load: Callable[[Any], Any] | None = None
    # For one without: does so with an interceptor, the driver's value and its type code.
    convert: Callable[[Any, Any, Any], Any] | None = None

    def read(self, stored: Any) -> Any:
        """Raises TypeError or ValueError if what the ORM would give cannot be told."""
        if self.kind is None:
            raise TypeError("of a type that only the ORM can read")
        if stored is None:
            return None
        value: Any = msgspec.convert(stored, self.kind, strict=False)
        return self.load(value) if self.load else value

    def spelling(self, value: Any) -> str:
        """One text for all values that the database may take for equal. Raises if in doubt."""
        if self.kind is int and isinstance(value, int | str):
            return str(int(value))
        if self.kind is UUID and isinstance(value, UUID | str):
            return (value if isinstance(value, UUID) else UUID(value)).hex
        if self.kind is str and isinstance(value, str):
            # Some collation ignores each of case, accents, width, kana, spaces and punctuation,
            # or takes "ä" for "ae" and "ß" for "s".
            latin = value if value.isascii() else anyascii(value)
            return _DOUBLED.sub("", _LOOSE.sub("", latin.lower()))
        if self.kind in (bool, date):
            return str(msgspec.convert(value, self.kind, strict=False))
        raise TypeError("not a value of this column")

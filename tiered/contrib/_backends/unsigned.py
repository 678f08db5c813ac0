"""Pickles for a backend that has no secret. Whoever can write to Redis may have made them, so they
can name only the classes of plain data, and no function."""

import copyreg
import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from tiered._base.errors import EncodeError
from tiered._values.pickling import PROTOCOL

_PLAIN = (
    *(int, float, complex, str, list, dict, set, Counter, OrderedDict, defaultdict, deque),
    *(date, datetime, time, timedelta, timezone, ZoneInfo, Decimal, UUID),
)


class _Pickler(pickle.Pickler):
    # A zone's own pickle calls `getattr`.
    dispatch_table = copyreg.dispatch_table | {ZoneInfo: lambda zone: (ZoneInfo, (zone.key,))}


class _Unpickler(pickle.Unpickler):
    classes: dict[tuple[str, str], type]

    def find_class(self, module: str, name: str) -> type:
        if found := self.classes.get((module, name)):
            return found
        raise pickle.UnpicklingError(f"it needs {module}.{name}")


class UnsignedPickles:
    """`remedy` tells where the secret goes. The framework's own classes are in `more`."""

    def __init__(self, remedy: str, more: Iterable[type] = ()) -> None:
        self._remedy = remedy
        self._classes = {(each.__module__, each.__qualname__): each for each in (*_PLAIN, *more)}

    def dumps(self, value: Any) -> bytes:
        _Pickler(file := io.BytesIO(), PROTOCOL).dump(value)
        try:
            self.loads(data := file.getvalue())
        except pickle.UnpicklingError as error:
            raise EncodeError(
                f"this {type(value).__qualname__} cannot be cached without a secret to sign its "
                f"pickle with, since {error}: {self._remedy}"
            ) from None
        return data

    def loads(self, data: bytes) -> Any:
        """Raises `UnpicklingError` for any other name, before it is imported."""
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.classes = self._classes
        return unpickler.load()

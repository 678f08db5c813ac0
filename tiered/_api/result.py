"""What `lookup` returns."""

from typing import Generic

import msgspec

from tiered._api.generics import Value
from tiered._core.reading.request import Source


class Result(msgspec.Struct, Generic[Value], frozen=True):
    """A value, and where it came from.

    Attributes:
        value: None for a key that does not exist, or that was not found.
        source: `"local"`, `"redis"`, `"origin"` (the loader), `"bloom"` or `"fallback"`. None if
            there was no loader and no tier had the key.
        stale: Whether it has expired, or may have been invalidated without this node hearing of it.
        age: The seconds since it was loaded.
    """

    __module__ = "tiered"

    value: Value | None
    source: Source | None
    stale: bool
    age: float

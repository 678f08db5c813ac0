"""pytz has a class for each zone, and an instance for each offset that the zone has had."""

from datetime import timedelta
from typing import Any

import pytz

from tiered._values import registry
from tiered._values.kind import atom
from tiered._values.refusal import Refusal

_SECOND = timedelta(seconds=1)


def _split(zone: Any) -> Any:
    _, given = zone.__reduce__()  # Its pickle has the name, and any offset, dst and abbreviation.
    if len(given) == 4:
        name, offset, dst, abbreviation = given
        parts = [name, (timedelta(seconds=offset), timedelta(seconds=dst), abbreviation)]
    else:
        parts = zone.zone or zone.utcoffset(None) // timedelta(minutes=1)
    if _build(parts) is not zone:
        raise Refusal("has a time zone that pytz.timezone does not give")
    return parts


def _build(parts: Any) -> Any:
    if type(parts) is list:
        name, (offset, dst, abbreviation) = parts
        return pytz.tzinfo.unpickler(name, offset // _SECOND, dst // _SECOND, abbreviation)
    return pytz.timezone(parts) if type(parts) is str else pytz.FixedOffset(int.__int__(parts))


_ZONE = atom(pytz.BaseTzInfo, _split, _build)
registry.add_family(pytz.BaseTzInfo, lambda _: _ZONE)
registry.add_family(type(pytz.FixedOffset(1)), lambda _: _ZONE)

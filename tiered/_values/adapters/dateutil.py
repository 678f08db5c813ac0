"""The zones that dateutil's parser and `gettz` give."""

import time
from typing import Any

from dateutil import tz

from tiered._values import registry
from tiered._values.exact.standard import ZONE_KEY
from tiered._values.kind import atom
from tiered._values.refusal import Refusal


def _split_file(zone: Any) -> str:
    # The zone's pickle is the only stable way to learn its file's name.
    key: str = zone.__reduce_ex__(2)[1][1].rpartition("zoneinfo/")[2]
    if not ZONE_KEY.fullmatch(key) or tz.gettz(key) != zone:
        raise Refusal("has a time zone that tz.gettz(name) does not give")
    return key


def _build_file(key: str) -> Any:
    zone = tz.gettz(key) if ZONE_KEY.fullmatch(key) else None  # it would open any path
    if not isinstance(zone, tz.tzfile):
        raise ValueError
    return zone


_FILE = atom(tz.tzfile, _split_file, _build_file)
registry.add_family(tz.tzfile, lambda _: _FILE)
registry.add(
    atom(tz.tzutc, lambda _: None, lambda _: tz.UTC),
    atom(
        tz.tzoffset,
        lambda zone: [zone.tzname(None), zone.utcoffset(None)],
        lambda parts: tz.tzoffset(*list.copy(parts)),
    ),
    # On a machine in another zone it would mean another instant, so there it is a miss.
    atom(
        tz.tzlocal,
        lambda _: None,
        lambda _: tz.tzlocal(),
        shape=f"{time.tzname}{time.timezone},{time.altzone}",
    ),
)

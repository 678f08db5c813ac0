"""HTTP header fields, read as RFC 9110 and RFC 9111 spell them."""

import calendar
import re
from collections.abc import Iterable
from email.utils import parsedate_to_datetime

Headers = tuple[tuple[bytes, bytes], ...]
# By lower-case name, with repeated lines joined.
Fields = dict[bytes, bytes]

_DIRECTIVE = re.compile(rb'([^\s,;="]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,;]*)))?')
_ENTITY_TAG = re.compile(rb'"[^"]*"|[^\s,"]+')
_LARGEST_NUMBER = 2**31
# The three forms of RFC 9110 §5.6.7. `email.utils` alone takes many more, and any unknown zone.
_DATE = re.compile(
    rb"[a-z]{3}, \d\d [a-z]{3} \d{4} \d\d:\d\d:\d\d GMT"
    rb"|[a-z]{3,6}day, \d\d-[a-z]{3}-\d\d \d\d:\d\d:\d\d GMT"
    rb"|[a-z]{3} [a-z]{3} [ \d]\d \d\d:\d\d:\d\d \d{4}",
    re.IGNORECASE,
)
_BYTE_RANGE = re.compile(rb"bytes=(\d{0,18})-(\d{0,18})", re.IGNORECASE)


def fields_of(headers: Iterable[tuple[bytes, bytes]]) -> Fields:
    fields: Fields = {}
    for name, value in headers:
        name = name.lower()
        fields[name] = b"%b, %b" % (fields[name], value) if name in fields else value
    return fields


def names_in(value: bytes) -> set[bytes]:
    return set(value.lower().replace(b",", b" ").split())


def directives_of(fields: Fields) -> dict[bytes, bytes]:
    """Those of Cache-Control. One that is given twice, differently, has no argument."""
    found: dict[bytes, bytes] = {}
    for name, quoted, bare in _DIRECTIVE.findall(fields.get(b"cache-control", b"").lower()):
        if found.setdefault(name, quoted or bare) != (quoted or bare):
            found[name] = b""
    return found


def number_in(value: bytes) -> int:
    """Zero for what is not a whole number."""
    if not value.isdigit():
        return 0
    return min(int(value.lstrip(b"0")[:11] or b"0"), _LARGEST_NUMBER)


def time_in(value: bytes) -> int | None:
    """An HTTP date as Unix time, or None for anything else."""
    if not _DATE.fullmatch(value.strip()):
        return None
    try:
        return calendar.timegm(parsedate_to_datetime(value.decode()).timetuple())
    except ValueError:
        return None


def bytes_in(value: bytes, size: int) -> range:
    """What a Range asks of a body. Empty unless it is one range, and the body has some of it."""
    first, last = found.groups() if (found := _BYTE_RANGE.fullmatch(value)) else (b"", b"")
    if first:
        return range(size)[int(first) : int(last or size) + 1]
    return range(size)[max(size - int(last or 0), 0) :]


def entity_tags_in(value: bytes) -> list[bytes]:
    """Without `W/`, for the weak comparison."""
    return _ENTITY_TAG.findall(value.replace(b'W/"', b'"'))

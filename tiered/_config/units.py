"""Durations, sizes, numbers and switches, as people write them.

Each reader takes a value and its name for errors, and returns the plain form or raises
ConfigError. All of them take text too, since the environment has nothing else.

    Duration  seconds, a timedelta, "500ms", "30 min", "1h30m" or "PT5M", up to 100 years; the units
              are us, ms, s, m, h, d, w and their English names
    Size      bytes; "64 MB" and "64M" count in powers of 1000, "64MiB" and "64Mi" of 1024
    Share     0.1 or "10%"
    Rate      20 or "20/s"
    Switch    true or false; as text also yes, no, on, off, 1 and 0

Letter case does not matter. What could be read in two ways is refused: "1,5s", "1M" for a duration,
and 10.000 for a count.
"""

import math
import re
from datetime import timedelta
from decimal import Decimal
from numbers import Real

from tiered._base.errors import ConfigError
from tiered._config.spelling import suggestion
from tiered._config.urls import redact_url

Duration = float | timedelta | str

# Both are far past any real use, and within what timers, Redis and Lua's numbers can hold.
MAX_SECONDS = 100 * 365 * 86400
MAX_COUNT = 2**53
_MAX_TEXT = 100

_MICROSECONDS = {
    unit: length
    for units, length in [
        ("us μs microsecond microseconds", 1),
        ("ms msec msecs millis millisecond milliseconds", 1000),
        ("s sec secs second seconds", 10**6),
        ("m min mins minute minutes", 60 * 10**6),
        ("h hr hrs hour hours", 3600 * 10**6),
        ("d day days", 86400 * 10**6),
        ("w wk week weeks", 7 * 86400 * 10**6),
    ]
    for unit in units.split()
}
_SIZE_UNITS = {
    prefix + binary + "B": (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kMGT", 1)
    for binary in ("", "i")
}
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    spelling.lower(): length
    for unit, length in _SIZE_UNITS.items()
    for spelling in (unit, unit[:-1])
}
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_AMOUNT = r"(\d+(?:_\d+)*(?:\.\d+)?|\.\d+)\s*([^\W\d_]+)"
# One thousand to some readers, and one to others.
THOUSANDS = r"[1-9]\d{0,2}\.000"


def shown(value: object) -> str:
    """A value for a message. Only plain ones are spelled out: others may hold a secret."""
    if isinstance(value, str):
        text = redact_url(value) if "://" in value else value
        return repr(text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "...")
    if isinstance(value, int) and abs(value) > 10**30:
        return "a number of over 30 digits"
    if isinstance(value, int | float | timedelta | type | None):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def refusal(name: str, wanted: str, value: object, hint: str = "") -> ConfigError:
    """The error for a value that is not what the setting takes."""
    return ConfigError(f"{name} must be {wanted}, not {shown(value)}{hint and '; '}{hint}")


def _number(value: object, name: str, wanted: str) -> float | None:
    """The finite number that the value is or spells, or None for text that spells none."""
    if isinstance(value, str):
        if len(value) > _MAX_TEXT:
            raise refusal(name, wanted, value)
        if re.search(r"\d,\d", value):
            hint = "a comma is ambiguous: write 1.5 for a fraction and 1500 for thousands"
            raise refusal(name, wanted, value, hint)
    elif isinstance(value, bool) or not isinstance(value, int | float | Real | Decimal):
        raise refusal(name, wanted, value)
    try:
        result = float(value)
    except ValueError:
        return None
    except OverflowError:
        result = math.inf
    if not math.isfinite(result):
        raise refusal(name, wanted, value)
    return result


def number(value: object, name: str, wanted: str = "a number") -> float:
    """A finite number, zero or more."""
    result = _number(value, name, wanted)
    if result is None or result < 0:
        raise refusal(name, wanted, value)
    return result


def count(value: object, name: str, wanted: str = "a whole number of 1 or more") -> int:
    """A whole number, one or more."""
    result = number(value, name, wanted)
    if isinstance(value, str) and re.fullmatch(THOUSANDS, value.strip()):
        raise refusal(name, wanted, value, "the point is ambiguous: write digits alone")
    if result < 1 or not result.is_integer():
        raise refusal(name, wanted, value)
    if result > MAX_COUNT:
        raise refusal(name, f"at most {MAX_COUNT}", value)
    return int(result)


def share(value: object, name: str, *, zero: bool = False, whole: bool = False) -> float:
    """A part of a whole, as 0.1 or "10%". `zero` and `whole` allow 0 and 1."""
    limits = f"{'from' if zero else 'above'} 0 and {'up to' if whole else 'below'} 1"
    wanted = f'a share {limits}, such as 0.1 or "10%"'
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,3}(\.\d{1,30})?\s*%\s*", value):
        result = float(Decimal(value.replace("%", "").strip()) / 100)
    else:
        result = number(value, name, wanted)
    if result > 1 or (result == 1 and not whole) or not (result or zero):
        raise refusal(name, wanted, value)
    return result


def flag(value: object, name: str) -> bool:
    """True or false."""
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    if isinstance(value, str) and (word := value.strip().lower()) in _FLAGS:
        return _FLAGS[word]
    raise refusal(name, "true or false", value)


def seconds(value: object, name: str) -> float:
    """A duration of zero or more: seconds, a timedelta, or text such as "1h30m"."""
    wanted = 'a duration such as 30 (seconds), "500ms" or "1h30m"'
    result = value.total_seconds() if isinstance(value, timedelta) else _number(value, name, wanted)
    if result is None:
        result = _spelled_seconds(str(value), name, wanted)
    if result < 0:
        raise refusal(name, "a duration that is not negative", value)
    if result > MAX_SECONDS:
        raise refusal(name, "at most 100 years", value)
    return result


def positive_seconds(value: object, name: str) -> float:
    """A duration above zero."""
    result = seconds(value, name)
    if not result:
        raise refusal(name, "a duration above zero", value)
    return result


def _spelled_seconds(text: str, name: str, wanted: str) -> float:
    if text.strip().upper().startswith("P"):
        import msgspec

        try:
            return msgspec.convert(text.strip(), timedelta).total_seconds()
        except msgspec.ValidationError:
            raise refusal(name, wanted, text) from None
    if not re.fullmatch(rf"\s*(?:{_AMOUNT},?\s*)+", text):
        raise refusal(name, wanted, text)
    parts = re.findall(_AMOUNT, text)
    if [unit for _, unit in parts] == ["M"]:
        raise refusal(name, wanted, text, "M could be minutes or months: write min, or d for days")
    if any(unit.casefold() not in _MICROSECONDS for _, unit in parts):
        raise refusal(name, wanted, text, "the units are ms, s, m, h, d and w")
    return float(sum(Decimal(n) * _MICROSECONDS[unit.casefold()] for n, unit in parts) / 10**6)


def size(value: object, name: str) -> int:
    """A number of bytes, or text such as "64 MB" (powers of 1000) or "64MiB" (of 1024)."""
    wanted = 'a size such as 65536 (bytes), "64MB" or "64MiB"'
    if _number(value, name, wanted) is not None:
        return count(value, name)
    match = re.fullmatch(_AMOUNT, str(value).strip())
    if not match:
        raise refusal(name, wanted, value)
    amount, unit = match.groups()
    if unit.lower() not in _BYTES:
        raise refusal(name, wanted, value, suggestion(unit, _SIZE_UNITS))
    if re.fullmatch(THOUSANDS, amount):
        raise refusal(name, wanted, value, "the point is ambiguous: write digits alone")
    return count(int(Decimal(amount) * _BYTES[unit.lower()]), name)


def duration_text(length: float) -> str:
    """Seconds as text that `seconds` reads back, to the microsecond: "1h30m"."""
    left, text = round(length * 10**6), ""
    for unit in ("d", "h", "m", "s", "ms", "us"):
        amount, left = divmod(left, _MICROSECONDS[unit])
        text += f"{amount}{unit}" if amount else ""
    return text or "0s"


def size_text(length: int) -> str:
    """Bytes as text that `size` reads back exactly: "64MiB"."""
    exact = [(each, unit) for unit, each in _SIZE_UNITS.items() if length % each == 0]
    each, unit = max(exact, default=(1, "B"))
    return f"{length // each}{unit.replace('ki', 'Ki')}"

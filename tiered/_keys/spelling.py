"""The pieces that every key text is spelled from. Changing them renames entries in Redis.

A user's string never holds a bare `( ) , < #`, so those can give a text its structure.
"""

import re
import sys
from enum import Enum, Flag
from pathlib import PurePath

from xxhash import xxh3_128_hexdigest

LONGEST = 200  # Bytes of a text that is kept whole.
DEEPEST = 64  # Containers inside containers.
SHORT_INT = 10 ** (LONGEST - 1)  # Whatever lies strictly within plus and minus this is kept whole.
_HEAD = 48  # Bytes that stay readable in front of a hash.

# Fixed ranges, because `str.isprintable` changes with each Python's Unicode tables: our marks,
# Cluster's braces, controls, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile(r"[%(),<#{}\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
find_unsafe = _UNSAFE.search


def _percent(match: re.Match[str]) -> str:
    return "%" + match[0].encode(errors="surrogatepass").hex("%").upper()


def escaped(string: str) -> str:
    return _UNSAFE.sub(_percent, string)


def _hashed(head: str, whole: bytes, *, seed: int) -> str:
    """Each kind of input has its own seed, so equal bytes of two kinds stay apart."""
    return f"{head.encode()[:_HEAD].decode(errors='ignore')}#{xxh3_128_hexdigest(whole, seed)}"


def shortened(text: str) -> str:
    """A finished text, or its beginning and its hash."""
    if len(text) <= LONGEST and text.isascii():
        return text
    whole = text.encode()
    return text if len(whole) <= LONGEST else _hashed(text[:_HEAD], whole, seed=0)


def string_text(string: str) -> str:
    if len(string) > LONGEST:
        return _hashed(escaped(string[:_HEAD]), string.encode(errors="surrogatepass"), seed=1)
    return shortened(escaped(string)) or "<>"


def int_text(number: int) -> str:
    # A process may refuse to write more than 640 decimal digits, and writing them is quadratic.
    if number.bit_length() > 2000:
        return _hashed("", hex(number).encode(), seed=2)
    return string_text(str(number))


def bytes_text(data: bytes | bytearray) -> str:
    return data.hex() if len(data) <= _HEAD else _hashed("", bytes(data), seed=3)


def member_text(member: Enum) -> str:
    # A combination of flags may have no name.
    label = member._value_ if isinstance(member, Flag) else member._name_
    return f"<{class_text(type(member))}.{escaped(str(label))}>"


def class_text(kind: type) -> str:
    return escaped(f"{module_name(kind.__module__)}.{kind.__qualname__}")


def module_name(name: str) -> str:
    """The name under which other processes import the module, even where it is the program."""
    if name not in ("__main__", "__mp_main__"):
        return name
    module = sys.modules.get(name)
    if spec := getattr(module, "__spec__", None):
        return str(spec.name)
    path = getattr(module, "__file__", None)
    return PurePath(path).stem if path else "__main__"

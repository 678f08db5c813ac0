"""The pieces that every key text is spelled from. Changing them renames entries in Redis.

A user's string never holds a bare `( ) , < #`, so those can give a text its structure.
"""

import hashlib
import re
import sys
from collections.abc import Callable
from enum import Enum, Flag
from pathlib import PurePath

from xxhash import xxh3_128_hexdigest

WHOLE = 200  # Bytes of a text that is kept whole.
SEAL = 33  # Bytes of `#` and a digest.
LONGEST = WHOLE + SEAL
DEEPEST = 64  # Containers inside containers.
SHORT_INT = 10 ** (WHOLE - 1)  # Whatever lies strictly within plus and minus this is kept whole.
_WORTH_REMEMBERING = 32  # Characters: less than the digest of a long string takes.
_MOST_REPEATED = 20_000_000
_HEAD = 48  # Bytes that stay readable in front of a hash.

# Fixed ranges, because `str.isprintable` changes with each Python's Unicode tables: our marks,
# Cluster's braces, controls, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile(r"[%(),<#{}\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
find_unsafe = _UNSAFE.search

# Takes a seed. Each kind of input has its own, so equal bytes of two kinds stay apart.
Digest = Callable[[bytes, int], str]
# For names whose collision costs no more than a needless invalidation.
quick: Digest = xxh3_128_hexdigest


class SharedParts(dict[tuple[int, int], tuple[str, object]]):
    """The long texts of one key's parts, by id and depth. Each part is kept, so its id stays.

    A part that appears again is not read again, so `x = [x, x]` soon meets the limit.
    """

    _repeated = 0  # Characters.

    def recall(self, part: object, depth: int) -> str | None:
        if not (known := self.get((id(part), depth))):
            return None
        self._repeated += len(known[0])
        if self._repeated > _MOST_REPEATED:
            raise TypeError(
                f"it repeats shared parts for over {_MOST_REPEATED // 10**6} million characters"
            )
        return known[0]

    def remember(self, part: object, depth: int, text: str) -> str:
        if len(text) > _WORTH_REMEMBERING:
            self[id(part), depth] = text, part
        return text


def _percent(match: re.Match[str]) -> str:
    return "%" + match[0].encode(errors="surrogatepass").hex("%").upper()


def escaped(string: str) -> str:
    return _UNSAFE.sub(_percent, string)


def secure(data: bytes, seed: int = 0) -> str:
    """A digest whose collisions a stranger cannot work out, as they can xxhash's."""
    digest = hashlib.sha256(bytes([seed]))
    digest.update(data)
    return digest.hexdigest()[:32]


def digest_of(*parts: object) -> str:
    """For parts whose `repr` says all about them."""
    return secure(ascii(parts).encode())


def _hashed(head: str, digest: str) -> str:
    return f"{head.encode()[:_HEAD].decode(errors='ignore')}#{digest}"


def shortened(text: str, digest: Digest) -> str:
    """A finished text, or its beginning and its hash."""
    if len(text) <= WHOLE and text.isascii():
        return text
    whole = text.encode()
    return text if len(whole) <= WHOLE else _hashed(text[:_HEAD], digest(whole, 0))


def string_text(string: str, digest: Digest) -> str:
    if len(string) > WHOLE:
        return _hashed(escaped(string[:_HEAD]), digest(string.encode(errors="surrogatepass"), 1))
    return shortened(escaped(string), digest) or "<>"


def int_text(number: int, digest: Digest) -> str:
    # A process may refuse to write more than 640 decimal digits, and writing them is quadratic.
    if number.bit_length() > 2000:
        return _hashed("", digest(hex(number).encode(), 2))
    return string_text(str(number), digest)


def bytes_text(data: bytes, digest: Digest) -> str:
    return data.hex() if len(data) <= _HEAD else _hashed("", digest(data, 3))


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

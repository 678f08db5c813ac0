"""The interface of the formats (exact, pickle, JSON, a user's codec), and their common header.

A payload is a header and a body:

    byte 0       the format version
    byte 1       the header's length
    byte 2       the format's code
    byte 3       1 if the body is compressed
    bytes 4-11   the fingerprint of the declared type
    the rest     the format's recipe: how to open the body, the same for many values
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

Data = bytes | memoryview
Thaw = Callable[[Any], Any]  # makes a caller's own copy of what the local tier holds
Packed = tuple[bytes, object, Thaw | None, int]  # payload, held, thaw, size
Unpacked = tuple[Any, object, Thaw | None, int]  # the caller's value, held, thaw, size
Opener = Callable[[Data, int], Unpacked]  # from a payload, and where its body starts

VERSION = 1
FIXED_BYTES = 12


def header(code: int, fingerprint: bytes, recipe: bytes = b"") -> bytes:
    return bytes((VERSION, FIXED_BYTES + len(recipe), code, 0)) + fingerprint + recipe


class Converted(partial[Any]):
    """Marks a thaw whose copies differ from the loader's result. Its own caller gets a copy too."""


def converted(thaw: Thaw | None) -> Converted:
    return Converted(thaw or (lambda held: held))


class Format(Protocol):
    code: int
    name: str

    def write(self, value: Any) -> Packed:
        """Raises Refusal for a value that would not come back the same."""

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        """Recipes and bodies are untrusted: any exception means that they cannot be read."""

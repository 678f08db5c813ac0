"""Loads the C library and tells it how to hash keys."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from datetime import date
from numbers import Number
from typing import TYPE_CHECKING
from uuid import UUID

import xxhash

from tiered._keys.text import key_text, unsealed

try:
    import tiered._bloom._native as _native
except ModuleNotFoundError as error:
    if error.name == "tiered._bloom._native":
        error.add_note(
            "This is tiered's source folder, where its C extension is not built. Run "
            "`pip install -e .` in the clone, or start Python outside it to use an installed copy."
        )
    raise

ffi, lib = _native.ffi, _native.lib


def key_bytes(key: object) -> bytes:
    """What is hashed for a key. native/keyed.c has shortcuts for str, int and bytes."""
    if isinstance(key, bytes | bytearray | memoryview):
        return bytes(key)
    if isinstance(key, str):
        return str.encode(key, "utf-8", "surrogatepass")
    if isinstance(key, int) and not isinstance(key, bool) and key.bit_length() <= 2000:
        return b"%d" % key  # In full, to equal its text; `key_text` shortens it.
    text = unsealed(key_text(key)).encode()
    # These equal no string, and no string's UTF-8 holds 0xFF.
    return (
        text
        if isinstance(key, UUID | date | Number) and not isinstance(key, int)
        else b"\xff" + text
    )


def xxh3_address() -> int:
    """Where xxhash's C function is, or 0: its Windows builds, for one, export only Python's.

    Going through the Python function gives the same hashes, at several times the cost.
    """
    try:
        function = ctypes.CDLL(sys.modules["xxhash._xxhash"].__file__).XXH3_64bits
    except (KeyError, AttributeError, OSError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def configure() -> None:
    keyed.configure(key_bytes, xxhash.xxh3_64_intdigest, xxh3_address())


# One library may hold several modules (PEP 489), but `import` finds only the one it is named for.
_spec = importlib.util.spec_from_file_location("tiered._bloom._keyed", _native.__file__)
assert _spec and _spec.loader
keyed = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(keyed)
configure()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lib.bloom_forked)

hash_into: Callable[[bytearray, Iterator[object], int], None] = keyed.hash_into

if TYPE_CHECKING:

    class Keyed:
        def _allocate(self, blocks: int, rounds: int, /) -> int: ...
        def add(self, key: object, /) -> None:
            """Add a key. `key in filter` is true from then on."""

        def __contains__(self, key: object, /) -> bool: ...

else:
    Keyed = keyed.Keyed

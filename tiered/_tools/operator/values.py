"""A stored value as text or JSON, with none of the program's code."""

import math
import pickletools
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from tiered._base.secrets import is_secret
from tiered._store import record
from tiered._values import compression

# The codec of the frameworks' backends: a signature, a letter for the kind, and the value.
_BACKEND_CODEC = "Sealed"
_SIGNATURE_BYTES = 32
_LARGEST_PICKLE = 1 << 20
_DATES: dict[str, Any] = {"date": date, "datetime": datetime}

SESSION = "it is a user's session"
LOCAL = "this {} is kept out of Redis; show_values = true lets the tools see it"
_UNREADABLE = "only the program's own codec can read it"


def is_backend(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("codec")).endswith(_BACKEND_CODEC)


def is_session(text: str) -> bool:
    return text.startswith("session%23")


def describe(payload: bytes, *, added: int = 0, as_json: bool = False) -> dict[str, Any]:
    """Its `codec`, and its `value` or why that is `withheld`. `added` is a counter's increments."""
    from tiered._values.preview import preview

    codec, readable, value = preview(payload := record.without_version(payload))
    try:
        if codec == _BACKEND_CODEC:
            readable, value = True, _backend_value(payload)
        if readable:
            value = value + added if added and type(value) is int else value
            return {"codec": codec, "value": _as_json(value) if as_json else _text(value)}
    except Exception:  # Damaged bytes can make a decoder raise anything.
        pass
    return {"codec": codec, "withheld": _UNREADABLE}


def _backend_value(payload: bytes) -> object:
    body = payload[payload[1] :]
    body = (compression.decompress(body) if payload[3] else body)[_SIGNATURE_BYTES:]
    kind, data = body[:1], body[1:]
    if kind == b"b":
        return _outline(data[:_LARGEST_PICKLE])
    return int(data, 16) if kind == b"i" else data.decode(errors="replace")


@dataclass(repr=False)
class _Pickled:
    """A container, a class or an instance in a pickle. It is only ever printed."""

    opcode: str
    parts: list[Any]

    def __repr__(self) -> str:
        if self.opcode == "STACK_GLOBAL":
            return f"{self.parts[-1]!s:.200}"
        parts = list(map(repr, self.parts))
        if "DICT" in self.opcode:
            items = zip(self.parts[::2], parts[::2], parts[1::2], strict=True)
            pairs = (f"{key}: {'***' if is_secret(name) else each}" for name, key, each in items)
            return ", ".join(pairs).join("{}")
        if self.opcode == "REDUCE" and (kind := _DATES.get(parts[0])):
            packed, *zone = self.parts[1].parts
            parts[1:2] = str(kind(packed)), *map(repr, zone)
        kinds = {"LIST": "[]", "TUPLE": "()", "SET": "{}"}
        if brackets := next((each for name, each in kinds.items() if name in self.opcode), ""):
            return ", ".join(parts).join(brackets)
        return f"<{' '.join(part for part in parts if part != '()')}>"


def _outline(pickled: bytes) -> object:
    """What a pickle holds, read from its opcodes. No name in it is imported or called."""
    stack: list[Any] = []
    marks: list[int] = []
    memo = []
    for opcode, argument, _ in pickletools.genops(pickled):
        name, before = opcode.name, opcode.stack_before
        marked = pickletools.markobject in before
        at = (
            marks.pop() - before.index(pickletools.markobject)
            if marked
            else len(stack) - len(before)
        )
        stack[at:], taken = [], stack[at:]
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE":  # Only a short thing is printed twice, so the text stays small.
            last = taken[0]
            short = last.opcode == "STACK_GLOBAL" if type(last) is _Pickled else len(last) < 200
            memo.append(last if short else ...)
            stack.append(last)
        elif name.startswith(("APPEND", "SETITEM", "ADDITEMS", "BUILD")):
            taken[0].parts += taken[1:]
            stack.append(taken[0])
        elif name == "STOP":
            return taken[0]
        elif opcode.stack_after:
            atoms = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
            made = argument if opcode.arg else atoms.get(name, _Pickled(name, taken))
            stack.append(memo[argument or 0] if name.endswith("GET") else made)
    raise ValueError("the pickle has no end")


def _text(value: object) -> str:
    try:
        return repr(value)
    except ValueError:
        return "<holds an integer too long to print>"


def _as_json(value: Any) -> Any:
    """What JSON lacks becomes the text of its repr."""
    kind = type(value)
    if kind in (list, tuple):
        return list(map(_as_json, value))
    if kind is dict and all(type(key) is str for key in value):
        return {key: _as_json(each) for key, each in value.items()}
    plain = (
        value is None
        or kind in (str, bool)
        or (kind is int and value.bit_length() <= 64)
        or (kind is float and math.isfinite(value))
    )
    return value if plain else _text(value)

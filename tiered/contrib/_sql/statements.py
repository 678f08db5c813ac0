"""What the text of a statement does to its transaction."""

import functools
import re
from enum import Enum, auto


class Effect(Enum):
    READ = auto()
    WRITE = auto()
    BEGIN = auto()
    COMMIT = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO = auto()


_VERB = re.compile(r"(?:[\s(]|--[^\n]*+|/\*.*?\*/)*+(\w+)", re.DOTALL)
_SAVEPOINT = re.compile(r"(?:\s+(?:WORK|TRANSACTION))?(\s+TO)?(?:\s+SAVEPOINT)?\s+([^\s;]+)", re.I)
_WRITES = re.compile(r"\b(?:INSERT|DELETE|MERGE|TRUNCATE|(?<!FOR\s)(?<!KEY\s)UPDATE)\b", re.I)
_READS = {"SELECT", "SHOW", "SET", "RESET", "PRAGMA", "VALUES", "TABLE", "FETCH", "RELEASE"}
_MAY_HOLD_WRITES = {"WITH", "EXPLAIN"}
_SHORT = 2000


def effect_of(sql: str) -> tuple[Effect, str]:
    """The effect, and the savepoint that it names. What is not known to read counts as a write."""
    return _remembered(sql) if len(sql) <= _SHORT else _parse(sql)


def _parse(sql: str) -> tuple[Effect, str]:
    if not (found := _VERB.match(sql)):
        return Effect.WRITE, ""
    verb = found[1].upper()
    if verb in _MAY_HOLD_WRITES or ";" in sql:
        if _WRITES.search(sql):
            return Effect.WRITE, ""
        if verb in _MAY_HOLD_WRITES:
            return Effect.READ, ""
    if verb in ("SAVEPOINT", "ROLLBACK"):
        named = _SAVEPOINT.match(sql, found.end())
        if named and (verb == "SAVEPOINT" or named[1]):
            effect = Effect.SAVEPOINT if verb == "SAVEPOINT" else Effect.ROLLBACK_TO
            return effect, named[2]
        return Effect.WRITE, ""
    if verb in ("BEGIN", "START"):
        return Effect.BEGIN, ""
    if verb in ("COMMIT", "END"):
        return Effect.COMMIT, ""
    return Effect.READ if verb in _READS else Effect.WRITE, ""


_remembered = functools.lru_cache(maxsize=1024)(_parse)

"""The statements in a text, and the kind of each. All pass here, so none is parsed."""

import functools
import itertools
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from tiered.contrib._sql.text.words import QUALIFIED, QUOTED, calls_in, code_of, without_comments

# Longer texts are not kept in memory.
REMEMBERED = 16_000


class Effect(Enum):
    READ = auto()
    # It changes rows, or is not known not to.
    WRITE = auto()
    # It changes the schema or privileges.
    DEFINE = auto()
    # It changes a setting of the session.
    SET = auto()
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()
    ROLLBACK_TO = auto()
    # The two phases of a two-phase commit.
    PREPARE = auto()
    COMMIT_PREPARED = auto()
    # It reads and changes no rows.
    NONE = auto()


class Step(NamedTuple):
    """One statement. `text` has no comments, and `code` has no strings either."""

    text: str
    code: str
    verb: str
    effect: Effect
    # As `words.calls_in` gives them.
    calls: frozenset[str]
    maybe_calls: frozenset[str]
    # MySQL commits the open transaction ahead of some statements.
    commits: bool
    # It asks what the statement before it did.
    looks_back: bool
    # It sets one of MySQL's user variables.
    assigns: bool
    # It takes a lock, so it may run just after another transaction's commit.
    locks: bool
    # It is not one of several in a script.
    is_alone: bool
    # It may read, write, define or lock tables.
    uses_tables: bool


class Script(NamedTuple):
    steps: tuple[Step, ...]
    # It is one query, and changes and locks nothing, unless one of its `maybe_calls` is a routine.
    only_reads: bool


WRITES = r"\b(?:INSERT|DELETE|MERGE|(?<!FOR\s)(?<!KEY\s)UPDATE|REPLACE(?=\s+INTO))\b"
# The first pattern that matches the start of a statement gives its effect.
_EFFECTS = [
    (re.compile(rf"[\s(]*(?:{pattern})(?!\w)", re.I | re.S), effect)
    for pattern, effect in [
        (rf"(?:WITH|EXPLAIN|ANALY[SZ]E|COPY\s*\().*{WRITES}", Effect.WRITE),
        (r"SELECT|WITH|VALUES|TABLE|DECLARE|FETCH|SHOW|COPY\b.*\bTO", Effect.READ),
        (r"EXPLAIN\b.*\bANALY[SZ]E", Effect.READ),
        (r"CREATE|ALTER|DROP|RENAME|TRUNCATE|REFRESH|GRANT|REVOKE", Effect.DEFINE),
        (r"SET|RESET|USE|DISCARD", Effect.SET),
        (r"PREPARE\s+TRANSACTION|XA\s+END", Effect.PREPARE),
        (r"COMMIT\s+PREPARED|XA\s+COMMIT", Effect.COMMIT_PREPARED),
        (r"ROLLBACK\s+PREPARED", Effect.NONE),
        (r"ROLLBACK(?:\s+\w+)?\s+TO", Effect.ROLLBACK_TO),
        (r"ROLLBACK|ABORT", Effect.ROLLBACK),
        (r"COMMIT|END", Effect.COMMIT),
        (r"SAVEPOINT", Effect.SAVEPOINT),
        (r"BEGIN|START\s+TRANSACTION|XA\s+(?:START|BEGIN)", Effect.BEGIN),
        (
            r"RELEASE|EXPLAIN|DESC|DESCRIBE|PRAGMA|MOVE|CLOSE|(?:UN)?LISTEN|NOTIFY|PREPARE|XA|FLUSH"
            r"|DEALLOCATE|(?:UN)?LOCK|VACUUM|ANALY[SZ]E|REINDEX|CLUSTER|OPTIMIZE|CHECK|CHECKPOINT"
            r"|COMMENT|KILL|ATTACH|DETACH",
            Effect.NONE,
        ),
    ]
]
# MariaDB and Oracle run a block of statements after a BEGIN that starts no transaction.
_BLOCK = re.compile(
    r"\s*BEGIN\s+(?!WORK|TRAN|DEFERR|IMMEDIATE|EXCLUSIVE|ISOLATION|READ|NOT\s+DEF)\w", re.I
)
_HAS_BODY = re.compile(
    r"\s*CREATE\b[^(]*\b(?:TRIGGER|PROCEDURE|FUNCTION|EVENT)\b.*\b(?:BEGIN|THEN)\b", re.I | re.S
)
_BLOCK_ENDS = re.compile(r"\s*END\b", re.I)
_MARIADB_PREFIX = re.compile(r"\s*SET\s+STATEMENT\s(?:'[^']*'|[^'])*?\sFOR\s", re.I)
_MYSQL_COMMITS = re.compile(
    r"\s*(?:BEGIN|START|LOCK|ANALYZE\s+TABLE|OPTIMIZE|REPAIR|CHECK|FLUSH|GRANT|REVOKE|ALTER|RENAME"
    r"|TRUNCATE|(?:CREATE|DROP)(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY)"
    r"|SET\b.*\bautocommit\s*=\s*(?:1|ON|TRUE))\b",
    re.I | re.S,
)
_LOOKS_BACK = re.compile(
    r"\b(?:(?:ROW_COUNT|FOUND_ROWS|changes)\s*\(|(?:warning|error)_count)", re.I
)
_LOCKS = re.compile(
    r"\b(?:UPDATE|DELETE|MERGE|FOR\s+(?:KEY\s+)?SHARE|SHARE\s+MODE|pg_\w*advisory\w*lock\w*"
    r"|get_lock)\b|^\s*(?:LOCK|CALL|BEGIN\s+(?:IMMEDIATE|EXCLUSIVE))\b",
    re.I,
)
_NAMED = re.compile(rf"\s*(?:CALL|EXECUTE)\s+({QUALIFIED})", re.I)
_CREATES_BY_QUERY = re.compile(r"\s*(?:CREATE\b[^(]*?\bTABLE\b.*\bSELECT|REFRESH)\b", re.I | re.S)


def script_of(sql: str, vendor: str) -> Script:
    return _remembered(sql, vendor) if len(sql) <= REMEMBERED else _script(sql, vendor)


def _script(sql: str, vendor: str) -> Script:
    if "--" in sql or "/*" in sql or "#" in sql:
        sql = without_comments(sql, vendor)
    texts = list(_split(sql, vendor)) if ";" in sql else [sql]
    steps = tuple(_step(text, vendor, is_alone=len(texts) == 1) for text in texts)
    is_odd = any(each.calls or each.assigns or each.looks_back or each.locks for each in steps)
    return Script(steps, not is_odd and [each.effect for each in steps] == [Effect.READ])


_remembered = functools.lru_cache(maxsize=2048)(_script)


def _split(sql: str, vendor: str) -> Iterator[str]:
    """The semicolons in the body of a trigger or a routine end nothing."""
    ends = [each.start() for each in re.finditer(f"{QUOTED[vendor]}|;", sql) if each[0] == ";"]
    pieces = [sql[start + 1 : end] for start, end in itertools.pairwise([-1, *ends, len(sql)])]
    codes = [code_of(piece, vendor) for piece in pieces]
    start = 0
    while start < len(pieces):
        end = start
        if _BLOCK.match(codes[start]) or _HAS_BODY.match(codes[start]):
            closing = [at for at in range(start, len(codes)) if _BLOCK_ENDS.match(codes[at])]
            # MySQL's blocks nest.
            end = (closing or [len(codes)])[-1 if vendor == "mysql" else 0]
        if codes[start].strip():
            yield ";".join(pieces[start : end + 1])
        start = end + 1


def _step(text: str, vendor: str, *, is_alone: bool) -> Step:
    if vendor == "mysql" and (prefix := _MARIADB_PREFIX.match(text)):
        text = text[prefix.end() :]
    code = code_of(text, vendor) if "'" in text or "$" in text else text
    verb = found[1].upper() if (found := re.match(r"[\s(]*(\w+)", code)) else ""
    effect = next((effect for pattern, effect in _EFFECTS if pattern.match(code)), Effect.WRITE)
    if block := _BLOCK.match(code):
        verb, effect = "DO", Effect.WRITE
    elif not code.strip():
        effect = Effect.NONE
    runs = effect in (Effect.READ, Effect.WRITE, Effect.SET) or _CREATES_BY_QUERY.match(code)
    calls = calls_in(_NAMED.sub(r"\1(", code, count=1) if runs else "", vendor)
    commits = vendor == "mysql" and not block and bool(_MYSQL_COMMITS.match(code))
    looks_back = vendor != "postgresql" and bool(_LOOKS_BACK.search(code))
    assigns = vendor == "mysql" and (":=" in code or "INTO @" in code.upper())
    locks = bool(_LOCKS.search(code))
    uses_tables = effect in (Effect.READ, Effect.WRITE, Effect.DEFINE) or verb == "LOCK"
    uses_tables |= vendor == "mysql" and verb == "SET" and "(" in code  # It may call a routine.
    traits = commits, looks_back, assigns, locks, is_alone, uses_tables
    return Step(text, code, verb, effect, *calls, *traits)

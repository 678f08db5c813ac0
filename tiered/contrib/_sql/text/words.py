"""Strings, comments and names in SQL. Names are compared in lower case, without their schema."""

import re
from collections import defaultdict

NAME = r'(?:"(?:[^"]|"")+"|`[^`]+`|[^\W\d][\w$]*)'
QUALIFIED = rf"{NAME}(?:\s*\.\s*{NAME})*"
_STANDARD = r"""--[^\n]*|'[^']*'|"[^"]*"|`[^`]*`"""


def _nested_comment(depth: int) -> str:
    """PostgreSQL's comments nest. Deeper ones stay in the text, which is then not understood."""
    inner = f"|{_nested_comment(depth - 1)}" if depth > 1 else ""
    return rf"/\*(?:[^*/]++|\*(?!/)|/(?!\*){inner})*+\*/"


# By vendor: comments, strings and quoted names.
QUOTED = defaultdict(
    lambda: rf"/\*(?s:.*?)\*/|{_STANDARD}",
    postgresql=rf"\b[eE]'(?s:[^'\\]|\\.|'')*+'|\$(?P<tag>(?!\d)\w*)\$(?s:.*?)\$(?P=tag)\$"
    f"|{_nested_comment(8)}|{_STANDARD}",
    mysql=r"""(?:--\s|#)[^\n]*|/\*(?!M?!)(?s:.*?)\*/|'(?s:[^'\\]|\\.)*+'|"(?s:[^"\\]|\\.)*+"|`[^`]*`""",
)

_NAMES = re.compile(NAME)
_CALLS = re.compile(rf"(\)\s*\.\s*|\.\s*)?({NAME})(\s*\()?|%\(\w+\)s")
# Keywords, types and built-in functions whose result follows from their arguments.
_STEADY = """
abs all and any array array_agg as avg between bool_and bool_or by case cast ceil ceiling char
char_length coalesce concat concat_ws conflict count cume_dist date date_part date_trunc decimal
dense_rank distinct else except exists extract filter first_value floor from greatest group
group_concat having ifnull in instr intersect join json_agg json_build_object json_extract
json_type json_unquote jsonb_agg jsonb_build_object key lag last_value lateral lead least left
length like limit lower lpad ltrim max min mod not ntile nullif numeric offset on or over position
power rank replace returning reverse right round row row_number rpad rtrim select set sign sqrt
string_agg strpos substr substring sum then trim union unnest upper using values varchar when where
django_date_extract django_date_trunc django_datetime_cast_date django_datetime_extract
django_datetime_trunc
"""
STEADY = frozenset(_STEADY.split())
# Columns that no catalog lists: SQLite's names for the key, and PostgreSQL's versions of a row.
SYSTEM_COLUMNS = frozenset({"rowid", "_rowid_", "oid", "ctid", "xmin", "xmax", "cmin", "cmax"})

# What a query says when its answer depends on who asks.
_PERSONAL = re.compile(
    r"\b(?:current_(?:setting|user|role|schemas?)|session_user|pg_has_role|has_\w+_privilege)\b"
    r"|\b(?:user|database)\s*\(|(?<![\w<@])@@?[a-z_`']",
    re.I,
)
# Only PostgreSQL reads a bare `user` as `current_user`. Elsewhere it is a table's name.
_USER = re.compile(r'(?<![."])\buser\b(?!")', re.I)
# What it says when it takes a lock, or gives what only this connection can know.
_UNSHAREABLE = re.compile(
    r"\bFOR\s+(?:NO\s+KEY\s+|KEY\s+)?(?:UPDATE|SHARE)\b|\bLOCK\s+IN\s+SHARE\b|^\s*(?:LOCK|FETCH|SHOW)\b"
    r"|\b(?:pg_(?:try_)?advisory\w+|get_lock|last_insert_(?:row)?id|lastval|currval|found_rows"
    r"|row_count|changes)\s*\(",
    re.I,
)
# What it says when its answer depends on the time or on chance, though it calls no function.
CLOCK = re.compile(
    r"\b(?:current_(?:date|time\w*)|localtime\w*|utc_\w+|TABLESAMPLE)\b|'(?:now|today)'"
    r"|\bdate\s*\(\s*\)",
    re.I,
)


def traits_of(text: str, code: str, vendor: str) -> set[str]:
    """What a query's answer depends on beside rows: "personal", "unshareable" and "timed"."""
    personal = _PERSONAL.search(code) or (vendor == "postgresql" and _USER.search(code))
    found = {
        "personal": personal,
        "unshareable": _UNSHAREABLE.search(code),
        "timed": CLOCK.search(text),
    }
    return {name for name, match in found.items() if match}


def code_of(sql: str, vendor: str) -> str:
    """The SQL without its comments, and with its strings emptied."""
    return re.sub(QUOTED[vendor], _emptied, sql)


def _emptied(found: re.Match[str]) -> str:
    return found[0] if found[0][0] in '"`' else " " if found[0][0] in "-/#" else "''"


def without_comments(sql: str, vendor: str) -> str:
    return re.sub(QUOTED[vendor], lambda found: " " if found[0][0] in "-/#" else found[0], sql)


def plain(name: str) -> str:
    """The last part of a name, unquoted."""
    name = str(_NAMES.findall(name)[-1])
    return (name[1:-1].replace('""', '"') if name[0] in '"`' else name).lower()


def names_in(code: str) -> frozenset[str]:
    return frozenset(map(plain, set(_NAMES.findall(code))))


def calls_in(code: str, vendor: str) -> tuple[frozenset[str], frozenset[str]]:
    """The functions that it seems to call, and the names that are calls only if a routine has them.

    The second kind are the `STEADY` names, and columns: PostgreSQL reads `t.f` as `f(t)`.
    """
    calls, maybe = set(), set()
    for dot, name, bracket in set(_CALLS.findall(code)):
        if dot.startswith(")") or (bracket and (dot or plain(name) not in STEADY)):
            calls.add(plain(name))
        elif bracket or (dot and vendor == "postgresql"):
            maybe.add(plain(name))
    return frozenset(calls), frozenset(maybe)

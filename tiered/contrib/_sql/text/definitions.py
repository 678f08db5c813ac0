"""What a statement that changes the schema or privileges does to the tables that exist."""

import re
from typing import NamedTuple

from tiered.contrib._sql.text.words import QUALIFIED, names_in, plain

_IF = r"(?:\s+(?:CONCURRENTLY|ONLY|IF\s+(?:NOT\s+)?EXISTS))*\s+"
_KIND = re.compile(
    r"\s*(?P<verb>\w+)\b[^(]*?\b(?P<kind>TABLES?|VIEW|INDEX|TRIGGER|SEQUENCE|STATISTICS|POLICY|RULE"
    r"|FUNCTION|PROCEDURE|ROUTINE|AGGREGATE|SCHEMA|DATABASE|EXTENSION|TYPE|DOMAIN|ROLE|USER|EVENT)\b"
    rf"(?:{_IF}(?P<name>{QUALIFIED}))?",
    re.I,
)
_REFERENCE = re.compile(rf"\bREFERENCES\s+{QUALIFIED}", re.I)
_TEMPORARY = re.compile(r"\s*CREATE\s+(?:(?:OR|REPLACE|GLOBAL|LOCAL)\s+)*TEMP(?:ORARY)?\b", re.I)
_TEMPORARY_SCHEMAS = {"sqlite": "temp.", "postgresql": "pg_temp."}
_HOLD_NO_ROWS = {"INDEX", "TRIGGER", "SEQUENCE", "STATISTICS", "ROLE", "USER", "EVENT"}
_ROUTINES = {"FUNCTION", "PROCEDURE", "ROUTINE", "AGGREGATE"}


class Definition(NamedTuple):
    # The tables, views and routines whose answers it may change. None: any.
    names: frozenset[str] | None = frozenset()
    # It makes, changes or drops a view or a routine.
    of_code: bool = False
    temporary: bool = False
    kind: str = ""


def definition_of(code: str, verb: str, vendor: str) -> Definition:
    found = _KIND.match(code)
    kind = found["kind"].upper() if found else ""
    own = frozenset([plain(found["name"])] if found and found["name"] else [])
    names = names_in(_REFERENCE.sub("", code))
    of_code = kind in _ROUTINES or kind == "VIEW"
    if verb in ("TRUNCATE", "GRANT", "REVOKE") or kind in ("POLICY", "RULE"):
        return Definition(None if verb == "REVOKE" and "schema" in names else names, kind=kind)
    if verb in ("CREATE", "REFRESH"):
        spelled = (found["name"] or "").lower().replace('"', "") if found else ""
        temporary = _TEMPORARY.match(code) or spelled.startswith(
            _TEMPORARY_SCHEMAS.get(vendor, ".")
        )
        relation = of_code or kind == "TABLE"
        return Definition(own if relation else frozenset(), of_code, bool(temporary), kind)
    if kind in _HOLD_NO_ROWS:
        return Definition()
    if kind in ("TABLE", "TABLES", "VIEW") or (of_code and "cascade" not in names):
        return Definition(names, of_code)
    return Definition(None, of_code=True)

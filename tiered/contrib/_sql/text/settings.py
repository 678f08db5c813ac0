"""The settings of a session that can change a query's answer, as its statements left them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tiered.contrib._sql.text.statement import COMPUTED
from tiered.contrib._sql.text.steps import Step

# The value of a setting that cannot be told. As a name: any of the application's own.
UNKNOWN = "?"
# The name of a made-up setting: the application's listeners have run for this transaction.
LISTENERS = "tiered listeners"

_SET = re.compile(
    r"\s*(?P<verb>\w+)\s+(?:(?P<local>LOCAL)\s+|SESSION\s+(?!AUTH))?"
    r'(?P<name>TIME\s+ZONE|SESSION\s+AUTHORIZATION|[\w.@"]+)\s*(?::?=|TO\b)?\s*(?P<value>.*)',
    re.I | re.S,
)
_FURTHER = re.compile(r"(?:,\s*(?:SESSION\s+)?([\w.@]+)\s*:?=)", re.I)
_ROLES = ("role", "session authorization")
_LEFT_OVER = " by a loader"
_SCHEMAS = ("search_path", "database")
_SYNONYMS = {"schema": "search_path", "time zone": "timezone"}
# The server's settings that change no query's answer.
_HARMLESS = re.compile(
    r"transaction.*|default_transaction.*|characteristics|constraints|names|global|persist.*|password"
    r"|.*_buffer_size|tmp_table_size|effective_.*|.*_collapse_limit|geqo.*|min_parallel_.*"
    r"|autocommit|application_name|.*timeout|.*_mem|.*_cost|enable_.*|jit.*|max_.*|client_.*|log_.*"
    r"|synchronous_commit|plan_cache_mode|session_replication_role|.*_checks|sql_auto_is_null"
    r"|optimizer_.*|innodb_.*|default_storage_engine|sql_log_bin|tx_.*|plans|sequences|temp.*"
)
# An application's own settings reach only the queries that ask for them. An extension's reach any.
_OWN = re.compile(r"\?|@.*|(?!pg_trgm|hnsw|ivfflat).*\..*")


class Settings(NamedTuple):
    """Values by name. A commit keeps the `lasting` ones, and the `local` ones end with it."""

    lasting: Mapping[str, str] = {}
    local: Mapping[str, str] = {}

    def put(self, name: str, value: str | None, *, local: bool = False) -> "Settings":
        """These settings with one changed. With no value, that one goes back to its default."""
        if name == "all":  # It leaves the role as it is.
            kept = [{k: v for k, v in each.items() if k in _ROLES} for each in self]
            return Settings(*kept)
        if _HARMLESS.fullmatch(name) and not _OWN.fullmatch(name):
            return self
        if local:
            return Settings(self.lasting, {**self.local, name: value or ""})
        lasting = {k: v for k, v in {**self.lasting, name: value}.items() if v}
        return Settings(lasting, {k: v for k, v in self.local.items() if k != name})

    @property
    def role(self) -> str:
        if not (self.lasting or self.local):
            return ""
        return " ".join(v for k, v in self.current(own=False) if k in _ROLES)

    @property
    def names_a_schema(self) -> bool:
        return any(name in _SCHEMAS for name in self._chosen())

    @property
    def names_a_tenant(self) -> bool:
        """Whether one of them is of a kind that a policy of row-level security asks for."""
        return any(name in _SCHEMAS + _ROLES or _OWN.fullmatch(name) for name in self._chosen())

    def _chosen(self) -> list[str]:
        return [name for name, value in self.current(own=True) if not value.endswith(_LEFT_OVER)]

    def left_over_since(self, before: "Settings") -> "Settings":
        """Mark what a loader has changed, so that it does not pass for the next call's choice."""
        marked = [
            {k: v if v in ("", UNKNOWN, old.get(k)) else v + _LEFT_OVER for k, v in new.items()}
            for new, old in zip(self, before, strict=True)
        ]
        return Settings(*marked)

    def current(self, *, own: bool) -> list[tuple[str, str]]:
        """`own`: the application's own too."""
        pairs = {**self.lasting, **self.local}.items()
        return sorted(pair for pair in pairs if pair[1] and (own or not _OWN.fullmatch(pair[0])))

    def after_transaction(self, before: "Settings", *, committed: bool | None) -> "Settings":
        """PostgreSQL's settings are undone by a rollback."""
        if committed is None and self.lasting != before.lasting:
            return Settings(self.lasting).put("any", UNKNOWN)
        return Settings(self.lasting if committed else before.lasting)

    def configured(self, calls: Iterable[Sequence[Any]]) -> "Settings":
        """The settings after PostgreSQL's `set_config` with these arguments."""
        settings = self
        for call in calls:
            name, value, local = call if len(call) == 3 else (None, None, None)
            if type(name) is not str:
                name, value = "any", COMPUTED
            told = value is not COMPUTED and type(local) is bool
            settings = settings.put(
                name.lower(), repr(value) if told else UNKNOWN, local=local is True
            )
        return settings

    def after(self, step: Step, parameters: Iterable[Any], vendor: str) -> "Settings":
        """The settings after a SET, a RESET, a USE or a DISCARD."""
        if step.verb == "DISCARD" and "ALL" in step.code.upper():
            return Settings()
        settings = self
        for name, value, local in _changes(step, list(parameters)):
            settings = settings.put(name, value, local=local and vendor == "postgresql")
        return settings


def _changes(step: Step, parameters: list[Any]) -> Iterator[tuple[str, str | None, bool]]:
    if step.verb == "USE":
        yield "database", step.text, False
    elif found := _SET.match(step.text):
        value: str | None = found["value"].strip()
        if step.verb != "SET" or found["value"].strip().upper() in ("DEFAULT", "NONE", "NULL"):
            value = None
        elif re.search(r"(?<!%)\(|@", step.code.partition("=")[2]):
            value = UNKNOWN
        elif parameters:
            value = f"{value} {parameters!r}"
        for given in (found["name"], *_FURTHER.findall(step.code)):
            name = re.sub(r'^@@(session\.)?|"', "", " ".join(given.lower().split()))
            yield _SYNONYMS.get(name, name), value, bool(found["local"])
    else:
        yield "any", UNKNOWN, False

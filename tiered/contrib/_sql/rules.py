"""Which keys and tags a row stands for."""

import inspect
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from tiered._api.decorators.parameters import several
from tiered._api.namespace import Namespace
from tiered._base.errors import ConfigError
from tiered._store.events import EVERY_TAG, Kind, Target
from tiered.contrib._sql.core import Node
from tiered.contrib._sql.schema.columns import Column, row_tag, rows_tag, table_tag

# A row's values by column. What stands for a column is up to the integration.
Row = Mapping[Any, Any]
Key = str | tuple[str, ...] | Callable[..., Any]
Tags = Callable[..., Any] | Iterable[Any]

# Of one statement. Redis remembers only so many tags, and forgetting one costs unrelated entries.
MAX_ROW_TAGS = 1000


class Rule:
    """Turns the values of some columns into targets."""

    def __init__(
        self,
        node: Node,
        label: str,
        columns: Mapping[str, Column],
        names: Sequence[str],
        make: Callable[..., list[Target]],
        wide: Target,
    ) -> None:
        """`columns`: those of the model, by the names that users give them."""
        for name in names:
            if name not in columns:
                raise ConfigError(
                    f"{label} has no column {name!r}. key= names columns, and so do the parameters "
                    f"of a key= or tags= function: {', '.join(columns)}"
                )
        self._node = node
        self._label = label
        self.names = names
        self.columns = [columns[name] for name in names]
        self.texts = [column for column in self.columns if column.kind is str]
        self.make = make
        self.wide = wide
        # It is about the loads that read a row, which match it however they spell its key.
        self.follows = wide[0] is Kind.TAG
        self._reported: set[int] = set()

    def targets(self, values: Sequence[Any]) -> list[Target]:
        try:
            return self.make(*values)
        except Exception as error:
            # The write has to go through, and the cache has to be right all the same.
            null = " on a NULL" if any(value is None for value in values) else ""
            self._report(logging.ERROR, f"its function raised {type(error).__name__}{null}")
            return [self.wide]

    def spelled(self, values: Sequence[Any]) -> list[Target]:
        """For the loads that found the row under another spelling."""
        if any(value is None for value in values):
            return []
        try:
            return [(Kind.TAG, "", row_tag(self.columns, values))]
        except (TypeError, ValueError):
            return []  # No load could spell it either, so they follow the table.

    def widened(self, cause: str) -> list[Target]:
        """What covers any row, for when the rows are not known."""
        if not self.names:
            return self.targets(())
        if cause:
            self._report(logging.WARNING, cause)
        return [self.wide]

    def _report(self, level: int, cause: str) -> None:
        if level not in self._reported and not self.follows:
            self._reported.add(level)
            what = f"all of namespace {self.wide[1]!r}" if self.wide[1] else "every tagged entry"
            message = f"a write to {self._label} invalidates {what}: {cause}"
            self._node.emit("wide_invalidation", level, message)


class BoundRule:
    """A rule, and what stands for each of its columns in a row."""

    def __init__(self, rule: Rule, columns: Sequence[Hashable]) -> None:
        self.rule = rule
        self.columns = columns

    def targets(self, rows: Sequence[Row], *, loose: bool) -> list[Target]:
        """`loose`: whether one of its columns takes texts that differ for equal."""
        rule = self.rule
        if rule.follows and len(rows) > MAX_ROW_TAGS:
            return rule.widened("")
        try:
            each = [self._values(row) for row in rows]
        except (TypeError, ValueError, LookupError):
            return rule.widened("without the ORM, its columns are missing or cannot be read")
        targets = [target for values in each for target in rule.targets(values)]
        if loose and not rule.follows:
            targets += [target for values in each for target in rule.spelled(values)]
        return targets

    def foreseen(self, row: Row) -> list[Target]:
        """What a write to the row would invalidate, as far as that can be told."""
        try:
            return self.rule.make(*self._values(row))
        except Exception:
            return []

    def _values(self, row: Row) -> list[Any]:
        return [row[column] for column in self.columns]


class StoredRule(BoundRule):
    """For rows that no ORM has converted: a driver's or a trigger's, by the columns' SQL names."""

    def _values(self, row: Row) -> list[Any]:
        pairs = zip(self.rule.columns, self.columns, strict=True)
        return [column.read(row[name]) for column, name in pairs]


def make_rules(
    node: Node,
    label: str,
    columns: Mapping[str, Column],
    namespace: Namespace | None,
    key: Key | None,
    tags: Tags | None,
) -> list[Rule]:
    """Check the arguments of `track`."""
    rules = []
    if namespace is not None:
        rules.append(_key_rule(node, label, columns, namespace, key))
    elif key is not None:
        raise ConfigError(f"key= needs its namespace: track({label}, namespace, key=...)")
    if tags is not None:
        rules.append(_tag_rule(node, label, columns, tags))
    return rules


def following_rules(node: Node, table: str, primary: Sequence[Column]) -> list[Rule]:
    """For the loads that read the table, and for those that read only some rows of it."""
    whole: Target = (Kind.TAG, "", table_tag(table))
    rules = [Rule(node, table, {}, (), lambda: [whole], whole)]
    if primary and all(column.kind for column in primary):

        def make(*values: Any) -> list[Target]:
            return [(Kind.TAG, "", row_tag(primary, values))]

        columns = {column.name: column for column in primary}
        rules.append(Rule(node, table, columns, [*columns], make, (Kind.TAG, "", rows_tag(table))))
    return rules


def _key_rule(
    node: Node, label: str, columns: Mapping[str, Column], namespace: Namespace, key: Key | None
) -> Rule:
    if not isinstance(namespace, Namespace):
        raise ConfigError(
            f"track takes a namespace after the model, not a {type(namespace).__name__}: "
            "pass what cache.namespace(name) returns"
        )
    if not node.owns(namespace):
        raise ConfigError(f"namespace {namespace.name!r} belongs to another cache")
    wide = (Kind.CLEAR, namespace.name, "")
    if key is None:
        return Rule(node, label, columns, (), lambda: [wide], wide)
    if callable(key):
        names, function = _by_name(key)
    elif isinstance(key, str):
        names, function = (key,), lambda value: value
    elif isinstance(key, tuple):
        names, function = key, lambda *values: values
    else:
        raise ConfigError("key= is a column's name, a tuple of names or a function of columns")

    zoned = any(columns[name].zoned for name in names if name in columns)

    def make(*values: Any) -> list[Target]:
        keys = _keys(function(*values))
        if zoned:  # The driver gives times in the zone of the writer's session.
            keys += _keys(function(*map(_in_utc, values)))
        return [node.key_target(namespace, each) for each in keys]

    return Rule(node, label, columns, names, make, wide)


def _keys(made: Any) -> list[Any]:
    return list(made) if isinstance(made, list | set | frozenset) else [made]


def _in_utc(value: Any) -> Any:
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value


def _tag_rule(node: Node, label: str, columns: Mapping[str, Column], tags: Tags) -> Rule:
    def targets(given: Any) -> list[Target]:
        tags = given if isinstance(given, tuple) else list(several(given))
        return [] if given is None else node.tag_targets(tags)

    if not callable(tags):
        fixed = targets(tags)
        return Rule(node, label, columns, (), lambda: fixed, EVERY_TAG)
    names, function = _by_name(tags)
    return Rule(node, label, columns, names, lambda *values: targets(function(*values)), EVERY_TAG)


def _by_name(function: Callable[..., Any]) -> tuple[tuple[str, ...], Callable[..., Any]]:
    """The columns that a function asks for, and a way to call it with their values in order."""
    if inspect.iscoroutinefunction(function):
        raise ConfigError("a key= or tags= function cannot be async")
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
        raise ConfigError("a key= or tags= function takes columns by name, as in lambda id: ...")
    names = tuple(each.name for each in parameters)
    return names, lambda *values: function(**dict(zip(names, values, strict=True)))

"""Which keys and tags a row stands for."""

import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from tiered._api.decorators.parameters import several
from tiered._api.namespace import Namespace
from tiered._base.errors import ConfigError
from tiered._base.signatures import signature
from tiered._integration import Kind, Node, Target

Key = str | tuple[str, ...] | Callable[..., Any]
Tags = Callable[..., Any] | Iterable[Any]

# On each value that is `set` with tags, which may be a rule's.
_SET_WITH_TAGS = "sql:/set"


class Rule:
    """Turns the values of some columns into targets. A rule of tags has no `namespace`."""

    def __init__(
        self,
        node: Node,
        label: str,
        names: Sequence[str],
        make: Callable[..., list[Target]],
        namespace: str = "",
    ) -> None:
        self._node = node
        self._label = label
        self.names = names
        self._make = make
        self.namespace = namespace
        self._reported: set[int] = set()

    def targets(self, values: Sequence[Any]) -> list[Target] | None:
        """A row's targets. None if the user's function raises, which must not fail the write."""
        try:
            return self._make(*values)
        except Exception as error:
            null = " on a NULL" if any(value is None for value in values) else ""
            self._report(logging.ERROR, f"its function raised {type(error).__name__}{null}")
            return None

    def widened(self, cause: str, *, scanned: bool = False) -> list[Target]:
        """The targets for rows that are not known. The table's tags cover the loads that read it.

        `scanned`: the tags of all its rows are sent, which covers the values that were `set`.
        """
        if not self.names:
            return self.targets(()) or []
        if cause:
            self._report(logging.WARNING, cause)
        if self.namespace:
            return [(Kind.CLEAR, self.namespace, "")]
        return [] if scanned else [(Kind.TAG, "", _SET_WITH_TAGS)]

    def _report(self, level: int, cause: str) -> None:
        if level not in self._reported:
            self._reported.add(level)
            what = f"all of namespace {self.namespace!r}" if self.namespace else "all that read it"
            message = f"a write to {self._label} invalidates {what}: {cause}"
            self._node.emit("wide_invalidation", level, message)


def make_rules(
    node: Node,
    label: str,
    columns: Collection[str],
    namespace: Namespace | None,
    key: Key | None,
    tags: Tags | None,
) -> list[Rule]:
    """Check the arguments of `track`."""
    rules = []
    if namespace is not None:
        rules.append(_key_rule(node, label, namespace, key))
    elif key is not None:
        raise ConfigError(f"key= needs its namespace: track({label}, namespace, key=...)")
    if tags is not None:
        rules.append(_tag_rule(node, label, tags))
    for name in (name for rule in rules for name in rule.names if name not in columns):
        raise ConfigError(
            f"{label} has no column {name!r}. key= names columns, and so do the parameters "
            f"of a key= or tags= function: {', '.join(columns)}"
        )
    return rules


def _key_rule(node: Node, label: str, namespace: Namespace, key: Key | None) -> Rule:
    if not isinstance(namespace, Namespace):
        raise ConfigError(
            f"track takes a namespace after the model, not a {type(namespace).__name__}: "
            "pass what cache.namespace(name) returns"
        )
    if not node.owns(namespace):
        raise ConfigError(f"namespace {namespace.name!r} belongs to another cache")
    if key is None:
        return Rule(node, label, (), lambda: [(Kind.CLEAR, namespace.name, "")], namespace.name)
    if callable(key):
        names, function = _by_name(key)
    elif isinstance(key, str):
        names, function = (key,), lambda value: value
    elif isinstance(key, tuple):
        names, function = key, lambda *values: values
    else:
        raise ConfigError("key= is a column's name, a tuple of names or a function of columns")

    def make(*values: Any) -> list[Target]:
        keys = _keys(function(*values))
        # The driver gives times in the zone of the writer's session.
        if any(isinstance(value, datetime) for value in values):
            keys += _keys(function(*map(_in_utc, values)))
        return [node.key_target(namespace, each) for each in keys]

    return Rule(node, label, names, make, namespace.name)


def _keys(made: Any) -> list[Any]:
    return list(made) if isinstance(made, list | set | frozenset) else [made]


def _in_utc(value: Any) -> Any:
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value


def _tag_rule(node: Node, label: str, tags: Tags) -> Rule:
    def targets(given: Any) -> list[Target]:
        tags = given if isinstance(given, tuple) else list(several(given))
        return [] if given is None else node.tag_targets(tags)

    if not callable(tags):
        fixed = targets(tags)
        return Rule(node, label, (), lambda: fixed)
    names, function = _by_name(tags)
    node.tag_sets(_SET_WITH_TAGS)
    return Rule(node, label, names, lambda *values: targets(function(*values)))


def _by_name(function: Callable[..., Any]) -> tuple[tuple[str, ...], Callable[..., Any]]:
    """The columns that a function asks for, and a way to call it with their values in order."""
    if inspect.iscoroutinefunction(function):
        raise ConfigError("a key= or tags= function cannot be async")
    parameters = signature(function).parameters.values()
    if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
        raise ConfigError("a key= or tags= function takes columns by name, as in lambda id: ...")
    names = tuple(each.name for each in parameters)
    return names, lambda *values: function(**dict(zip(names, values, strict=True)))

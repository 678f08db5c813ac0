"""Which keys and tags a row stands for."""

import inspect
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from tiered._api.decorators.parameters import several
from tiered._api.namespace import Namespace
from tiered._base.errors import ConfigError
from tiered._engine.node import Node
from tiered._engine.space import tag_texts
from tiered._shared.events import EVERY_TAG, Kind, Target

# A row's values by column. What stands for a column is up to the integration.
Row = Mapping[Any, Any]
Key = str | tuple[str, ...] | Callable[..., Any]
Tags = Callable[..., Any] | Iterable[Any]


class Rule:
    """Turns the values of some columns into targets."""

    def __init__(
        self,
        node: Node,
        label: str,
        names: Sequence[str],
        make: Callable[..., list[Target]],
        wide: Target,
    ) -> None:
        self._node = node
        self._label = label
        self.names = names
        self._make = make
        self._wide = wide
        self._reported: set[int] = set()

    def targets(self, values: Sequence[Any]) -> list[Target]:
        try:
            return self._make(*values)
        except Exception as error:
            # The write has to go through, and the cache has to be right all the same.
            if any(value is None for value in values):
                return []  # Most functions are not written for NULL, and no reader has that key.
            self._report(logging.ERROR, f"its function raised {type(error).__name__}")
            return [self._wide]

    def widened(self, cause: str) -> list[Target]:
        """What covers any row, for when the rows are not known."""
        if not self.names:
            return self.targets(())
        if cause:
            self._report(logging.WARNING, cause)
        return [self._wide]

    def _report(self, level: int, cause: str) -> None:
        if level not in self._reported:
            self._reported.add(level)
            what = f"all of namespace {self._wide[1]!r}" if self._wide[1] else "every tagged entry"
            message = f"a write to {self._label} invalidates {what}: {cause}"
            self._node.alerts.emit("wide_invalidation", level, message)


class BoundRule:
    """A rule, and the column behind each of its names."""

    def __init__(self, rule: Rule, columns: Sequence[Hashable]) -> None:
        self.rule = rule
        self.columns = columns

    def targets(self, row: Row) -> list[Target]:
        return self.rule.targets([row[column] for column in self.columns])


def make_rules(
    node: Node,
    label: str,
    available: Sequence[str],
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
    if not rules:
        raise ConfigError(f"track({label}) needs a namespace, tags= or both")
    for rule in rules:
        for name in rule.names:
            if name not in available:
                raise ConfigError(
                    f"{label} has no column {name!r}. key= names columns, and so do the parameters "
                    f"of a key= or tags= function: {', '.join(available)}"
                )
    return rules


def _key_rule(node: Node, label: str, namespace: Namespace, key: Key | None) -> Rule:
    if not isinstance(namespace, Namespace):
        raise ConfigError(
            f"track takes a namespace after the model, not a {type(namespace).__name__}: "
            "pass what cache.namespace(name) returns"
        )
    space = namespace._space
    if space.node is not node:
        raise ConfigError(f"namespace {space.name!r} belongs to another cache")
    wide = (Kind.CLEAR, space.name, "")
    if key is None:
        return Rule(node, label, (), lambda: [wide], wide)
    if callable(key):
        names, function = _by_name(key)
    elif isinstance(key, str):
        names, function = (key,), lambda value: value
    elif isinstance(key, tuple):
        names, function = key, lambda *values: values
    else:
        raise ConfigError("key= is a column's name, a tuple of names or a function of columns")

    def make(*values: Any) -> list[Target]:
        made = function(*values)
        keys = made if isinstance(made, list | set | frozenset) else (made,)
        return [(Kind.KEY, space.name, space.key_text(each)) for each in keys]

    return Rule(node, label, names, make, wide)


def _tag_rule(node: Node, label: str, tags: Tags) -> Rule:
    def targets(given: Any) -> list[Target]:
        return [] if given is None else [(Kind.TAG, "", tag) for tag in tag_texts(several(given))]

    if not callable(tags):
        fixed = targets(tags)
        return Rule(node, label, (), lambda: fixed, EVERY_TAG)
    names, function = _by_name(tags)
    return Rule(node, label, names, lambda *values: targets(function(*values)), EVERY_TAG)


def _by_name(function: Callable[..., Any]) -> tuple[tuple[str, ...], Callable[..., Any]]:
    """The columns that a function asks for, and a way to call it with their values in order."""
    if inspect.iscoroutinefunction(function):
        raise ConfigError("a key= or tags= function cannot be async")
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
        raise ConfigError("a key= or tags= function takes columns by name, as in lambda id: ...")
    names = tuple(each.name for each in parameters)
    return names, lambda *values: function(**dict(zip(names, values, strict=True)))

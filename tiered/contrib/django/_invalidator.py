"""`Invalidator`: the rules, and the databases that they apply to."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import connections, models, router

from tiered._api.cache import Cache
from tiered._api.decorators.parameters import several
from tiered._api.namespace import Namespace
from tiered._base.errors import ConfigError
from tiered._config.units import Duration
from tiered.contrib._sql.invalidator import BaseInvalidator, announce, check_rows
from tiered.contrib._sql.relay import Relay
from tiered.contrib._sql.rules import BoundRule, Key, Tags, make_rules
from tiered.contrib.django import _connections
from tiered.contrib.django._outbox import Office
from tiered.contrib.django._writes import shares_rows

APP = "tiered.contrib.django"


class Invalidator(BaseInvalidator):
    """Sends invalidations after each real commit, and keeps uncommitted and old rows uncached.

    It follows all databases, or those in `using`. With `outbox=True`, or the aliases of some
    databases, the invalidations are also written to a table in the same transaction.
    """

    __module__ = APP

    def __init__(
        self,
        cache: Cache,
        *,
        using: str | Iterable[str] | None = None,
        outbox: bool | str | Iterable[str] = False,
        relay_every: Duration = "1s",
    ) -> None:
        super().__init__(cache, relay_every)
        self._aliases = _checked("using", connections if using is None else using, connections)
        posting = self._aliases if outbox is True else outbox or ()
        posting = _checked("outbox", posting, self._aliases)
        if posting and not apps.is_installed(APP):
            raise ConfigError(f"the outbox needs {APP!r} in INSTALLED_APPS, and `migrate`")
        self._rules: dict[Any, list[BoundRule]] = {}
        self._relay_of = {
            alias: self._add_relay(partial(Office, alias, self._node.settings.prefix))
            for alias in posting
        }
        for alias in self._aliases:
            _connections.watch(alias, self)

    def track(
        self,
        model: Any,
        namespace: Namespace | None = None,
        *,
        key: Key | None = None,
        tags: Tags | None = None,
    ) -> None:
        """Declare what a changed row invalidates, by both its old and its new values.

        `model` is a model or a many-to-many field. `key` is a column's name, a tuple of names, or
        like `tags` a function whose parameters are named after columns. With no `key`, any change
        clears the namespace.
        """
        model = _concrete(model)
        columns = {field.attname: field.attname for field in model._meta.concrete_fields}
        if model._meta.pk.attname in columns:
            columns["pk"] = model._meta.pk.attname
        rules = make_rules(self._node, model.__name__, list(columns), namespace, key, tags)
        bound = [BoundRule(rule, [columns[name] for name in rule.names]) for rule in rules]
        self._rules = {**self._rules, model: [*self._rules.get(model, ()), *bound]}

    def announce(self, model: Any, *rows: Mapping[str, Any], using: str | None = None) -> None:
        """After raw SQL: these rows of the model have changed, or with none given, any may have."""
        check_rows(rows)
        model = _concrete(model)
        (alias,) = _checked("using", using or router.db_for_write(model), self._aliases)
        rules = [each.rule for _, some in self._related(model) for each in some]
        with _connections.in_a_transaction(connections[alias]):
            announce(_connections.unit_of(connections[alias], self), model.__name__, rules, rows)

    async def aannounce(
        self, model: Any, *rows: Mapping[str, Any], using: str | None = None
    ) -> None:
        await sync_to_async(self.announce)(model, *rows, using=using)

    def close(self) -> None:
        for alias in self._aliases:
            _connections.unwatch(alias, self)
        super().close()

    def _relay_for(self, alias: str) -> Relay | None:
        return self._relay_of.get(alias)

    def _rules_for(self, model: Any) -> list[tuple[Any, list[BoundRule]]]:
        return self._related(model) if self._tracks_now() else []

    def _related(self, model: Any) -> list[tuple[Any, list[BoundRule]]]:
        return [each for each in self._rules.items() if shares_rows(each[0], model)]


def _concrete(given: Any) -> Any:
    model: Any = getattr(given, "through", given)
    if not isinstance(model, models.base.ModelBase) or model._meta.abstract:
        shown = given if isinstance(given, type) else type(given)
        raise ConfigError(f"expected a model with a table or a many-to-many field, not {shown}")
    return model._meta.concrete_model


def _checked(setting: str, aliases: Any, known: Iterable[str]) -> tuple[str, ...]:
    for alias in (named := several(aliases)):
        if alias not in list(known):
            raise ConfigError(f"{setting}= names {alias!r}, which is none of {', '.join(known)}")
    return named

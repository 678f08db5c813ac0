"""`Invalidator`: the rules, and the databases that they apply to."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import connections, router
from django.db.models.signals import class_prepared

from tiered._api.cache import Cache
from tiered._api.decorators.parameters import several
from tiered._api.namespace import Namespace
from tiered._base.errors import ConfigError
from tiered._config.units import Duration
from tiered.contrib._sql.core import Load
from tiered.contrib._sql.instances import check_age, given_to, note_instances
from tiered.contrib._sql.invalidator import BaseInvalidator, announce, check_rows
from tiered.contrib._sql.relay import Relay
from tiered.contrib._sql.rules import BoundRule, Key, Rule, StoredRule, Tags, make_rules
from tiered.contrib._sql.schema.catalog import Catalog
from tiered.contrib._sql.tables import Table
from tiered.contrib.django import _connections, _models
from tiered.contrib.django._channel import DjangoChannel, in_a_transaction
from tiered.contrib.django._instances import holds_rows, instances_in
from tiered.contrib.django._outbox import Office
from tiered.contrib.django._places import Places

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
        # Replaced, never changed: other threads go through them.
        self._rules: dict[Any, list[BoundRule]] = {}
        self._following: dict[Any, list[BoundRule]] = {}
        self._catalogs = {alias: Catalog() for alias in self._aliases}
        self._models: dict[str, Any] = {}
        self._places = Places(self._node, self._aliases)
        self._watch_reads()
        class_prepared.connect(self._adopt)
        self._relay_of = {
            alias: self._add_relay(partial(Office, alias, self._node.prefix)) for alias in posting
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
        """Have every cached load that reads the model's table follow its writes, or add a rule.

        `model` is a model or a many-to-many field, or with no rule also an app, its label, or
        `django.apps.apps`. A rule says what a changed row invalidates, by both its old and its new
        values. `key` is a column's name, a tuple of names, or like `tags` a function whose
        parameters are named after columns. With no `key`, any change clears the namespace.

        A rule names columns as on an instance: `pk`, `category_id`. A proxy stands for its table,
        and `Product.labels` for its many-to-many table. A rule whose function raises widens. A load
        that reads over 256 rows by key follows the whole table, and one statement that writes over
        1,000 rows counts as a write to all.
        """
        if namespace is None and key is None and tags is None:
            for each in _models.models_in(model):
                for member in _models.family_of(each):
                    self._follow_model(member)
            return
        model = _models.concrete(model)
        fields = _models.fields_of(model)
        columns = {name: _models.column_of(field) for name, field in fields.items()}
        for rule in make_rules(self._node, model.__name__, columns, namespace, key, tags):
            bound = BoundRule(rule, [fields[name].attname for name in rule.names])
            self._rules = {**self._rules, model: [*self._rules.get(model, ()), bound]}
            for member in _models.family_of(model):
                self._store(model, rule, member)
        if namespace is not None:
            self._places.add_rule(namespace.name, model)

    def announce(self, model: Any, *rows: Mapping[str, Any], using: str | None = None) -> None:
        """After raw SQL: these rows of the model have changed, or with none given, any may have."""
        check_rows(rows)
        model = _models.concrete(model)
        (alias,) = _checked("using", using or router.db_for_write(model), self._aliases)
        rules = [each for _, some in self._related(model) for each in some]
        for parent in model._meta.all_parents:
            rules += self._following.get(parent, ())
        # A rule may say `pk` where a row says `id`, or the other way round.
        names = ["pk", *(each._meta.pk.attname for each in (model, *model._meta.all_parents))]
        rows = tuple(
            {**{name: row[given] for given in names if given in row for name in names}, **row}
            for row in rows
        )
        with in_a_transaction(connections[alias]):
            unit = DjangoChannel(connections[alias], self).unit()
            announce(unit, model.__name__, rules, rows)

    async def aannounce(
        self, model: Any, *rows: Mapping[str, Any], using: str | None = None
    ) -> None:
        await sync_to_async(self.announce)(model, *rows, using=using)

    def close(self) -> None:
        for alias in self._aliases:
            _connections.unwatch(alias, self)
        class_prepared.disconnect(self._adopt)
        super().close()

    def _relay_for(self, alias: str) -> Relay | None:
        return self._relay_of.get(alias)

    def _rules_for(self, model: Any) -> list[tuple[Any, list[BoundRule]]]:
        return self._related(model) if self._tracks_now() else []

    def _catalog_for(self, alias: str) -> Catalog:
        return self._catalogs[alias]

    def _table_named(self, given: Any) -> str:
        return _models.table_name(_models.concrete(given))

    def _context(self, namespace: str, held: list[object]) -> str | None:
        routed, own = self._places.of(namespace), self._places.of_instances(held)
        return routed if own is None else " ".join(filter(None, (routed, own)))

    def _look_at(self, load: Load) -> None:
        if (held := given_to(load, holds_rows)) and (found := list(instances_in(self, held))):
            note_instances(load, found)
            check_age(self._node, load, lambda: found)

    def _has_read(self, tables: list[Table], alias: str) -> None:
        self._places.note([self._models[table.name.lower()] for table in tables], [alias])

    def _table_of(self, model: Any) -> Table:
        self._models.setdefault(_models.table_name(model).lower(), model)
        return _models.table_of(self._tables, model)

    def _related(self, model: Any) -> list[tuple[Any, list[BoundRule]]]:
        model = model._meta.concrete_model
        found = {m: rules for m, rules in self._rules.items() if _models.shares_rows(m, model)}
        if following := self._following.get(model):
            found[model] = found.get(model, []) + following
        return list(found.items())

    def _follow_model(self, model: Any) -> None:
        primary = [field.attname for field in model._meta.pk_fields]
        rules = self._follow(self._table_of(model), _models.primary_of(model))
        bound = [BoundRule(rule, primary if rule.names else ()) for rule in rules]
        self._following = {**self._following, model: bound}

    def _store(self, model: Any, rule: Rule, member: Any) -> None:
        fields = _models.fields_of(model)
        names = [_models.stored_as(fields[name], member) for name in rule.names]
        self._table_of(member).rules.append(StoredRule(rule, names))

    def _adopt(self, sender: Any, **_: Any) -> None:
        """A child that is defined after its parent was tracked."""
        for parent in () if sender._meta.proxy else sender._meta.all_parents:
            for bound in self._rules.get(parent, ()):
                self._store(parent, bound.rule, sender)
            if parent in self._following:
                self._follow_model(sender)


def _checked(setting: str, aliases: Any, known: Iterable[str]) -> tuple[str, ...]:
    for alias in (named := several(aliases)):
        if alias not in list(known):
            raise ConfigError(f"{setting}= names {alias!r}, which is none of {', '.join(known)}")
    return named

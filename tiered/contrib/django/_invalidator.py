"""`Invalidator`: Django's databases and models, for the shared code."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.db.models.signals import class_prepared

from tiered._api.cache import Cache
from tiered._api.decorators.parameters import several
from tiered._base.errors import ConfigError
from tiered._config.units import Duration
from tiered._integration import Load
from tiered.contrib._sql.databases import Database
from tiered.contrib._sql.instances import check_age, given_to, note_instances
from tiered.contrib._sql.invalidator import BaseInvalidator
from tiered.contrib._sql.rules import Rule
from tiered.contrib._sql.sources import DataSource, Prediction
from tiered.contrib._sql.tables import Model
from tiered.contrib.django import _connections, _models, _results, _sources
from tiered.contrib.django._instances import holds_rows, instances_in, note_reads_of
from tiered.contrib.django._interceptor import database_of, interceptor_of
from tiered.contrib.django._tests import is_testing

APP = "tiered.contrib.django"


class Invalidator(BaseInvalidator):
    """Sends invalidations after each real commit, and keeps uncommitted and old rows uncached.

    It follows all databases, or those in `using`. With `outbox=True`, or the aliases of some
    databases, the invalidations are also written to a table in the same transaction.
    `strict_tenants=False` promises that no loader or listener chooses a tenant.
    """

    __module__ = APP

    def __init__(
        self,
        cache: Cache,
        *,
        using: str | Iterable[str] | None = None,
        outbox: bool | str | Iterable[str] = False,
        relay_every: Duration = "1s",
        strict_tenants: bool = True,
    ) -> None:
        super().__init__(cache, relay_every, strict_tenants)
        self._aliases = _checked("using", connections if using is None else using, connections)
        with_outbox = self._aliases if outbox is True else outbox or ()
        with_outbox = _checked("outbox", with_outbox, self._aliases)
        if with_outbox and not apps.is_installed(APP):
            raise ConfigError(f"the outbox needs {APP!r} in INSTALLED_APPS, and `migrate`")
        self._usual = DEFAULT_DB_ALIAS if DEFAULT_DB_ALIAS in self._aliases else self._aliases[0]
        self._databases()  # Each alias notes its name, before a test run changes that.
        self._usual_name = connections.settings[self._usual]["NAME"]
        self._tenanted = _sources.tenanted(self._aliases)
        # By their tables, for the router.
        self._models: dict[str, Any] = {}
        self._rules: list[tuple[Any, Rule]] = []
        self._tracker.selectors_of = self._selectors_of
        self._start()
        class_prepared.connect(self._adopt)
        self._closing.callback(class_prepared.disconnect, self._adopt)
        for alias in with_outbox:
            self._add_relay(alias, partial(database_of, alias))
        for alias in self._aliases:
            _connections.watch(alias, self._tracker)
            self._closing.callback(_connections.unwatch, alias, self._tracker)
        self._tracker.connected()

    def cache_queries(self, model: Any, *, ttl: Duration | None = None, exclude: Any = ()) -> None:
        """Track these models, and cache every query that reads no other tables."""
        super().cache_queries(model, ttl=ttl, exclude=exclude)
        _results.install()
        for alias in self._aliases:
            _results.RESULTS[alias] = self._results
            self._closing.callback(_results.RESULTS.pop, alias, None)

    def announce(self, model: Any, *rows: Mapping[str, Any], using: str | None = None) -> None:
        """After raw SQL: these rows of the model have changed, or with none given, any may have."""
        found = self._model(model)
        using = using or router.db_for_write(_models.concrete(model))
        connection = connections[_checked("using", using, self._aliases)[0]]
        connection.ensure_connection()
        if interceptor := interceptor_of(connection):
            self._announce(interceptor, found, rows)

    async def aannounce(
        self, model: Any, *rows: Mapping[str, Any], using: str | None = None
    ) -> None:
        """The async form of `announce`."""
        await sync_to_async(self.announce)(model, *rows, using=using)

    def _model(self, given: Any) -> Model:
        return _models.model_of(_models.concrete(given))

    def _models_in(self, given: Any) -> Iterable[Model]:
        return map(_models.model_of, _models.models_in(given))

    def _follow(self, given: Any, exclude: Any) -> list[str]:
        names = super()._follow(given, exclude)
        for model in _models.models_in(given):
            self._know(model)
        return names

    def _add_rule(self, given: Any, model: Model, rule: Rule) -> None:
        super()._add_rule(given, model, rule)
        self._rules.append((concrete := _models.concrete(given), rule))
        self._know(concrete)
        if rule.namespace:
            routed = [each.name.lower() for each in model.layouts if _sources.has_routes()]
            self._tracker.sources.expect(rule.namespace, routed + self._tenanted)

    def _know(self, model: Any) -> None:
        for member in _models.family_of(model):
            if (name := _models.table_name(member).lower()) in self._tracker.tracked:
                self._models.setdefault(name, member)
                note_reads_of(member)

    def _adopt(self, sender: Any, **_: Any) -> None:
        """A child that is defined after its parent was tracked."""
        for parent in () if sender._meta.proxy else sender._meta.all_parents:
            name = _models.table_name(parent).lower()
            if self._models.get(name) is parent:
                if self._tracker.tracked[name].is_followed:
                    self._tracker.table(self._model(sender).layouts[0]).is_followed = True
                for rule in [rule for model, rule in self._rules if model is parent]:
                    super()._add_rule(parent, self._model(parent), rule)
                self._know(sender)

    def _databases(self) -> Sequence[Database]:
        return list(map(database_of, self._aliases))

    def _main(self) -> Database | None:
        """None in a test run, whose entries must not have the keys of the real database's."""
        name = connections.settings[self._usual]["NAME"]
        is_a_tests = name != self._usual_name or (
            is_testing() and ("test_" in str(name) or "memorydb" in str(name))
        )
        return None if is_a_tests else database_of(self._usual)

    def _predict(self, selectors: frozenset[str], held: list[object] | None) -> Prediction:
        own = _sources.aliases_of(held) if held else []
        switched = held is not None and self._tracker.sources.has_switched
        if not (selectors or own or switched):
            return Prediction()
        routed = set(_sources.aliases_for(selectors, self._models)) or {self._usual}
        sources = [
            source
            for alias in (self._aliases if switched else routed.union(own))
            for source in [
                _sources.source_of(alias, with_tenant=_sources.TENANT + alias in selectors)
            ]
            if alias in routed or alias in own or source.settings.current(own=False)
        ]
        # An instance chooses its database only for the queries that do not name one.
        named = [each for each in held or () if type(each) is str and each in own]
        return Prediction(
            sources,
            bool(selectors or own),
            (lambda _: True) if named else None,
            lambda: bool(own) or _sources.are_routed(selectors, self._models),
        )

    def _look_at(self, load: Load) -> None:
        if (held := given_to(load, holds_rows)) and (
            found := list(instances_in(self._tracker, held))
        ):
            note_instances(self._tracker, load, found)
            check_age(self._node, load, lambda: found)

    def _selectors_of(self, tables: Iterable[str], source: DataSource) -> list[str]:
        routed = [name for name in tables if name in self._models] if _sources.has_routes() else []
        own = source.scope and source.database.alias
        return routed + ([_sources.TENANT + own] if own else [])


def _checked(setting: str, aliases: Any, known: Iterable[str]) -> tuple[str, ...]:
    for alias in (named := several(aliases)):
        if alias not in list(known):
            raise ConfigError(f"{setting}= names {alias!r}, which is none of {', '.join(known)}")
    return named

"""The databases, schemas and settings that a call is about to reach."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from django.db import connections, router
from django.db.models import Model

from tiered._base.runtime import BLOCKING
from tiered.contrib._sql.sources import DataSource
from tiered.contrib._sql.text.settings import UNKNOWN
from tiered.contrib.django._interceptor import database_of, known_interceptor, scope_of

# A selector of this prefix and an alias: the namespace reads that alias's tenant schema.
TENANT = "tenant of "


def has_routes() -> bool:
    return bool(router.routers) and len(connections.settings) > 1


def are_routed(selectors: Collection[str], models: Mapping[str, Any]) -> bool:
    """Whether a router names a database for these tables, and does not leave it to the default."""
    asks = [each.db_for_read for each in router.routers if hasattr(each, "db_for_read")]
    named = [any(ask(models[name]) for ask in asks) for name in selectors if name in models]
    return bool(named) and all(named)


def tenanted(aliases: Iterable[str]) -> list[str]:
    return [TENANT + alias for alias in aliases if hasattr(connections[alias], "schema_name")]


def aliases_for(selectors: Collection[str], models: Mapping[str, Any]) -> Iterator[str]:
    """`selectors` are tables, whose models a router is asked about, and `tenanted` aliases."""
    for selector in selectors:
        if selector.startswith(TENANT):
            yield selector.removeprefix(TENANT)
        elif selector in models and has_routes():
            yield from (router.db_for_read(models[selector]), router.db_for_write(models[selector]))


def aliases_of(held: Iterable[Any]) -> list[str]:
    """The aliases that a loader holds, and those that its instances were read from."""
    if len(known := connections.settings) == 1:
        return []
    names = (each._state.db if issubclass(type(each), Model) else each for each in held)
    return [name for name in names if type(name) is str and name in known]


def source_of(alias: str, *, with_tenant: bool) -> DataSource:
    connection = connections[alias]
    scope = scope_of(connection) if with_tenant else ""
    # An async view has a connection object of its own, which knows nothing of its request's tenant.
    if scope and BLOCKING.stalls_a_loop():
        scope = UNKNOWN
    interceptor = known_interceptor(connection)
    return interceptor.source(scope) if interceptor else DataSource(database_of(alias), scope)

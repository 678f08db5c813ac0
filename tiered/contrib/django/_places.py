"""The databases, schemas and settings that a call is about to reach."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from django.db import connections, router
from django.db.models import Model

from tiered._base.runtime import BLOCKING
from tiered.contrib._sql.places import Place
from tiered.contrib._sql.text.settings import UNKNOWN
from tiered.contrib.django._channel import database_of, known_channel

# Among a namespace's subjects, ahead of the alias of a backend that has a tenant's schema.
TENANT = "tenant of "


def has_routes() -> bool:
    return bool(router.routers) and len(connections.settings) > 1


def tenanted(aliases: Iterable[str]) -> list[str]:
    return [TENANT + alias for alias in aliases if hasattr(connections[alias], "schema_name")]


def aliases_for(subjects: Collection[str], models: Mapping[str, Any]) -> Iterator[str]:
    """`subjects` are tables, whose models a router is asked about, and `tenanted` aliases."""
    for subject in subjects:
        if subject.startswith(TENANT):
            yield subject.removeprefix(TENANT)
        elif subject in models and has_routes():
            yield from (router.db_for_read(models[subject]), router.db_for_write(models[subject]))


def aliases_of(held: Iterable[Any]) -> list[str]:
    """Those that instances were read from."""
    if len(connections.settings) == 1:
        return []
    return [each._state.db for each in held if issubclass(type(each), Model) and each._state.db]


def place_of(alias: str, *, with_tenant: bool) -> Place:
    connection = connections[alias]
    scope = getattr(connection, "schema_name", "") if with_tenant else ""
    # An async view has a connection object of its own, which knows nothing of its request's tenant.
    if scope and BLOCKING.stalls_a_loop():
        scope = UNKNOWN
    channel = known_channel(connection)
    return channel.place(scope) if channel else Place(database_of(alias), scope)

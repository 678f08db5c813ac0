"""The databases and the schema that a namespace's loaders are sent to, which its entries vary by.

A namespace varies by the routes of the models that it reads. Its rules name some, and its loads
show the others. A process that has not seen those yet must not find another tenant's entry, so
such entries are never under the plain key, and a load that shows a new model is not stored.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.db.models import Model

from tiered._base.runtime import BLOCKING
from tiered.contrib._sql.core import Node

# An async view has a connection object of its own, which knows nothing of its request's tenant.
_UNKNOWN = "?"


class _Reads(NamedTuple):
    models: frozenset[Any] = frozenset()
    # The databases whose backend has a tenant's schema.
    tenanted: frozenset[str] = frozenset()
    # Of both, once they are more than the rules tell.
    digest: str = ""


class Places:
    def __init__(self, node: Node, aliases: Iterable[str]) -> None:
        self._node = node
        aliases = list(aliases)
        self._usual = aliases[0] if len(aliases) == 1 else DEFAULT_DB_ALIAS
        self._tenanted = frozenset(a for a in aliases if hasattr(connections[a], "schema_name"))
        self._reads: dict[str, _Reads] = {}
        databases = connections.settings
        usual = databases.get(self._usual, {})
        self._replicas = {
            alias
            for alias, other in databases.items()
            if other["TEST"]["MIRROR"] == self._usual
            or (other["NAME"] == usual.get("NAME") and other["OPTIONS"] == usual.get("OPTIONS"))
        }

    def add_rule(self, namespace: str, model: Any) -> None:
        known = self._reads.get(namespace, _Reads())
        self._reads[namespace] = known._replace(
            models=known.models | {model}, tenanted=self._tenanted
        )

    def of(self, namespace: str) -> str | None:
        """What the namespace's entries vary by now."""
        reads = self._reads.get(namespace)
        if reads is None or not (reads.tenanted or _routes()):
            return None
        if self._node.loads():  # The outer value is made of this one.
            self.note(reads.models, reads.tenanted)
        found = [reads.digest] if reads.digest else []
        for model in reads.models if _routes() else ():
            if (alias := self._database_of(model)) != self._usual:
                found.append(f"{model._meta.label_lower}={alias}")
        for alias in reads.tenanted:
            schema = _UNKNOWN if BLOCKING.stalls_a_loop() else connections[alias].schema_name
            found.append(f"{alias}.{schema}")
        return " ".join(sorted(found))

    def of_instances(self, held: Iterable[Any]) -> str | None:
        """What they vary by if an instance was read with `using`, where no router sends it."""
        if len(connections.settings) == 1:
            return None
        instances = [each for each in held if issubclass(type(each), Model)]
        elsewhere = [
            alias
            for each in instances
            if (alias := each._state.db) and alias not in self._replicas
            if alias != self._database_of(type(each))
        ]
        return " ".join(elsewhere) if instances else None

    def note(self, models: Iterable[Any], aliases: Iterable[str]) -> None:
        """The loads that the caller is inside read these models, or on these connections."""
        models = frozenset(models if _routes() else ())
        tenanted = self._tenanted.intersection(aliases)
        for load in self._node.loads() if models or tenanted else ():
            reads = self._reads.get(load.namespace, _Reads())
            if not (models <= reads.models and tenanted <= reads.tenanted):
                reads = _Reads(reads.models | models, reads.tenanted | tenanted)
                names = sorted(
                    [*(each._meta.label_lower for each in reads.models), *reads.tenanted]
                )
                reads = reads._replace(digest=xxhash.xxh3_64_hexdigest(" ".join(names).encode()))
                self._reads[load.namespace] = reads
                self._node.begin_varying(load.namespace)
            unknown = any(load.varies_by(f"{alias}.{_UNKNOWN}") for alias in tenanted)
            if (unknown and not load.settings.vary_by) or not load.varies_by(reads.digest):
                load.veto("another database")

    def _database_of(self, model: Any) -> str:
        alias: str = router.db_for_write(model)
        if alias == self._usual and (read := router.db_for_read(model)) not in self._replicas:
            return str(read)
        return alias


def _routes() -> bool:
    return bool(router.routers) and len(connections.settings) > 1

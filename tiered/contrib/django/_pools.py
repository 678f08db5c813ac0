"""A thread keeps its connection from psycopg's pool until its request ends, transaction or not."""

import math
from typing import Any

from tiered.contrib._sql.core import Node
from tiered.contrib._sql.unit import Bystander


class Pooled(Bystander):
    """It only tells the calls of its thread when others wait for a connection."""

    def __init__(self, node: Node, pool: Any) -> None:
        super().__init__(node)
        self._pool = pool
        self.began = math.inf

    def starves_a_load(self) -> bool:
        return bool(self._pool.get_stats().get("requests_waiting"))


def hold(connection: Any, node: Node) -> None:
    if connection.settings_dict["OPTIONS"].get("pool"):
        held = vars(connection).setdefault("_tiered_pooled", {})
        if node not in held:
            held[node] = Pooled(node, connection.pool)
        held[node].enter()


def let_go(connection: Any) -> None:
    for each in vars(connection).pop("_tiered_pooled", {}).values():
        each.discard()

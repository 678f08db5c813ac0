"""The namespaces that an operator has switched off on this node."""

import logging
from collections.abc import Mapping

from tiered._config.units import duration_text
from tiered._engine.fleet.messages import Bypass
from tiered._engine.node import Node
from tiered._engine.space import Space


class Bypasses:
    """A bypass ends by the node's own clock or by a later order, not when Redis loses it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        # By namespace, opened or not: the last order's id, and the ends of those in force.
        self._obeyed: dict[str, str] = {}
        self._until: dict[str, float] = {}
        self._announced: set[str] = set()

    def obey(self, orders: Mapping[str, Bypass]) -> None:
        node = self._node
        with node.lock:
            for name, order in orders.items():
                if self._obeyed.get(name) != order.id:
                    issued = min(order.issued - node.follower.clock_offset, node.clock())
                    self._until[name] = issued + order.seconds
            self._obeyed = {name: order.id for name, order in orders.items()}

    def cover(self, space: Space) -> None:
        """Under the node's lock."""
        until = self._until.get(space.name)
        space.bypassed = until is not None and self._node.clock() < until
        self._node.set_gates(space.name)

    def enforce(self) -> None:
        node = self._node
        for name, until in list(self._until.items()):
            with node.lock:
                left = until - node.clock()
                if left <= 0:
                    del self._until[name]
                if space := node.spaces.get(name):
                    self.cover(space)
            if space and left > 0 and name not in self._announced:
                self._announced.add(name)
                message = f"bypassed for {duration_text(round(left))}: reads go to the loader"
                node.alerts.emit("bypass", logging.WARNING, message, name)
            elif left <= 0 and name in self._announced:
                self._announced.remove(name)
                node.alerts.emit("bypass_ended", logging.INFO, "the bypass is over", name)

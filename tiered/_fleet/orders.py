"""An operator's timed orders for this node's namespaces: bypasses and audits."""

import logging
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from tiered._config.units import duration_text
from tiered._core.node import Node
from tiered._core.space import Space
from tiered._fleet.messages import Audit, Bypass

Order = TypeVar("Order", bound=Bypass)


class TimedOrders(Generic[Order]):
    """An order ends when its time is up or a newer order replaces it, not when Redis loses it."""

    def __init__(self, node: Node, kind: str, apply: Callable[[Space, Order | None], None]) -> None:
        self._node, self._kind, self._apply = node, kind, apply
        # By namespace, opened or not: its last order's id, and the order in force with its end.
        self._obeyed: dict[str, str] = {}
        self._in_force: dict[str, tuple[Order, float]] = {}
        self._announced: set[str] = set()

    def obey(self, orders: Mapping[str, Order]) -> None:
        node = self._node
        with node.spaces.lock:
            for name, order in orders.items():
                if self._obeyed.get(name) != order.id:
                    issued = min(order.issued - node.clock.offset, node.clock.now())
                    self._in_force[name] = order, issued + order.seconds
            self._obeyed = {name: order.id for name, order in orders.items()}

    def apply_to(self, space: Space) -> None:
        """Under the node's lock."""
        order, until = self._in_force.get(space.name, (None, 0.0))
        self._apply(space, order if self._node.clock.now() < until else None)

    def enforce(self) -> None:
        node = self._node
        for name, (order, until) in list(self._in_force.items()):
            with node.spaces.lock:
                left = until - node.clock.now()
                if left <= 0:
                    del self._in_force[name]
                if space := node.spaces.get(name):
                    self.apply_to(space)
            if space and left > 0 and name not in self._announced:
                self._announced.add(name)
                message = _announcement(order, duration_text(round(left)))
                node.alerts.emit(self._kind, logging.WARNING, message, name)
            elif left <= 0 and name in self._announced:
                self._announced.remove(name)
                message = f"the {self._kind} is over"
                node.alerts.emit(f"{self._kind}_ended", logging.INFO, message, name)


def _announcement(order: Bypass, left: str) -> str:
    if isinstance(order, Audit):
        return f"audited for {left}: {order.share * 100:g}% of the hits also run the loader"
    return f"bypassed for {left}: reads go to the loader"

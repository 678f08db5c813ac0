"""Reports configuration that applies to nothing, which is most often a misspelled name."""

import logging

from tiered._base.call import Call
from tiered._config.sources import Config
from tiered._engine.hooks import Observer
from tiered._engine.node import Node

# Time for a program to import the modules that open its namespaces.
GRACE = 60.0


class UnopenedSections(Observer):
    def __init__(self, node: Node, config: Config) -> None:
        self._node = node
        self._config = config
        self._due: float | None = None
        self._reported = False

    async def tend(self, call: Call) -> None:
        now = self._node.clock()
        if self._due is None:
            self._due = now + GRACE
        elif now >= self._due:
            await self.close(call)

    async def close(self, call: Call) -> None:
        if not self._reported:
            self._reported = True
            for message in self._config.unopened(self._node.spaces):
                self._node.alerts.emit("unopened_section", logging.WARNING, message)

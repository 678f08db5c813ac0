"""`with cache.transaction():`."""

from typing import Self

from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive
from tiered._engine.flows.write import commit
from tiered._engine.node import Node
from tiered._engine.transactions import Transaction


class TransactionBlock:
    """Holds invalidations back until its end, and sends them even if the block raised."""

    def __init__(self, node: Node, owner: object) -> None:
        self._node = node
        self._owner = owner
        self._open: list[Transaction] = []
        # After the block: whether Redis has acknowledged its invalidations.
        self.delivered = False

    def __enter__(self) -> Self:
        self._node.check_open()
        self._open.append(Transaction(self._node, writing=True))
        return self

    def __exit__(self, *exception: object) -> None:
        drive(self._end(BLOCKING))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self._end(ASYNC)

    async def _end(self, runtime: Runtime) -> None:
        self.delivered = await commit(self._open.pop(), self._node.call(runtime), nested=True)

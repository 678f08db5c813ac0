"""`with cache.consistent():`, `with cache.bypassed():` and `with cache.transaction():`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar

from tiered._base.runtime import ASYNC, BLOCKING, Runtime, drive
from tiered._core import loads, transactions
from tiered._core.consistency import Block, open_blocks
from tiered._core.node import Node
from tiered._core.space import Update

T = TypeVar("T")


class _Reusable(ABC, Generic[T]):
    """Threads and tasks may share one, and each of them may nest it."""

    def __init__(self, node: Node, owner: object) -> None:
        self._node = node
        self._owner = owner
        self._entered: dict[T, None] = {}

    @abstractmethod
    def _begin(self) -> T: ...

    @abstractmethod
    def _around(self) -> Iterable[Any]:
        """Those of any object that the caller is inside, innermost first."""

    @abstractmethod
    async def _end(self, entered: T, runtime: Runtime) -> None: ...

    def _leave(self) -> T:
        # A test's fixture may leave it in another context than it entered in.
        own: list[T] = [each for each in self._around() if each in self._entered] or [
            *self._entered
        ]
        del self._entered[own[0]]
        return own[0]

    def __enter__(self) -> Self:
        self._entered[self._begin()] = None
        return self

    def __exit__(self, *exception: object) -> None:
        drive(self._end(self._leave(), BLOCKING))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self._end(self._leave(), ASYNC)


class ConsistentBlock(_Reusable[Block]):
    """What `Cache.consistent` returns. Entering costs nothing: the first read checks the log."""

    def _begin(self) -> Block:
        return Block(self._node.check)

    def _around(self) -> Iterable[Block]:
        return open_blocks()

    async def _end(self, entered: Block, runtime: Runtime) -> None:
        entered.close()


class BypassedBlock(_Reusable[loads.Gate]):
    """What `Cache.bypassed` returns. Reads inside go to their loaders."""

    def _begin(self) -> loads.Gate:
        loads.LOADING.set(gate := loads.Gate(loads.LOADING.get(), self._node.spaces))
        return gate

    def _around(self) -> Iterable[object]:
        return loads.scopes()

    async def _end(self, entered: loads.Gate, runtime: Runtime) -> None:
        entered.over = True  # The next read lifts it.


class _Transaction(transactions.Transaction):
    def stage(self, update: Update) -> bool:
        """It cannot tell a commit from a rollback, so a `set` is only an invalidation."""
        return self.touch([update.target])


class TransactionBlock(_Reusable[transactions.Transaction]):
    """What `Cache.transaction` returns. It holds invalidations back until its end.

    Attributes:
        delivered (bool): After the block, whether Redis has acknowledged its invalidations.
    """

    delivered = False

    def _begin(self) -> transactions.Transaction:
        self._node.health.check_open()
        return _Transaction(self._node.spaces, writing=True)

    def _around(self) -> Iterable[object]:
        return reversed(transactions.OPEN.get())

    async def _end(self, entered: transactions.Transaction, runtime: Runtime) -> None:
        self.delivered = await self._node.writer.commit(entered, self._node.remote.budget(runtime))

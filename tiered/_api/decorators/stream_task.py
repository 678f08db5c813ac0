"""A task that takes the steps of one async generator, so that they outlive a cancelled caller."""

from collections.abc import Awaitable, Callable
from contextvars import copy_context
from math import inf
from typing import Any

from tiered._base.errors import TieredError
from tiered._base.runtime import ASYNC, Signal
from tiered._core.host import Host

Step = Callable[[Any, BaseException | None], Awaitable[Any]]


class StreamTask:
    """One task takes all the steps, since a generator may hold a cancel scope across its items.

    It takes each only when asked, so that `send` and `throw` still work. Once the caller has left,
    it runs `finish`. `ended` is called however the task ends.
    """

    def __init__(
        self,
        host: Host,
        step: Step,
        finish: Callable[[], Awaitable[None]],
        ended: Callable[[], None],
    ) -> None:
        self._step, self._finish, self._on_end = step, finish, ended
        self._asked, self._answered = Signal(), Signal()
        # What to send and to throw, and then the item and the error that came of it.
        self._question: tuple[Any, BaseException | None] | None = None
        self._answer: tuple[Any, BaseException | None] | None = None
        self._is_over = False
        host.spawn(self._run, copy_context(), self._ended)

    async def step(self, sent: Any, thrown: BaseException | None) -> Any:
        self._question, self._answer, self._answered = (sent, thrown), None, Signal()
        self._asked.fire()
        if not self._is_over:
            await ASYNC.wait(self._answered, inf)
        if self._answer is None:
            raise TieredError("the task that ran this cached generator was cancelled")
        item, error = self._answer
        if error:
            raise error
        return item

    def leave(self) -> None:
        self._question = None
        self._asked.fire()

    async def _run(self) -> None:
        try:
            while await ASYNC.wait(self._asked, inf) and (question := self._question):
                self._asked = Signal()
                try:
                    self._answer = await self._step(*question), None
                except BaseException as error:
                    if not (isinstance(error, Exception | SystemExit) or error is question[1]):
                        raise
                    self._answer = None, error
                self._answered.fire()
            await self._finish()
        finally:
            self._ended()

    def _ended(self) -> None:
        self._is_over = True
        self._on_end()
        self._answered.fire()

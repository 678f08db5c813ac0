"""Reloads apart from their callers: `rebuild="background"`, `refresh_ahead` and `soft_timeout`.

The loader runs in a copy of its caller's context variables, outside the caller's transactions:
on a worker thread after a blocking call, and as a task of the caller's loop after an async one.

A namespace runs a few at a time, and the rest queue. One that its caller waits for *skips* that
queue: it stands for a load that the caller would have run itself. But callers leave at their
`soft_timeout` and bring more, so none skips while a few that did are still running with no caller.

Up to 1,024 keys wait for a reload; past that, a later read starts it. After an error the old value
stands in, and the key is tried again in 1 s. Exit does not wait for a reload. If its loop ends
first, the next caller loads the expired key itself.
"""

import contextvars
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice

from msgspec.structs import replace

from tiered._base.errors import Overloaded
from tiered._base.locks import new_lock
from tiered._base.runtime import Carried, Runtime, Signal, close_lost_tasks, drive
from tiered._base.workers import Workers
from tiered._core import context, loads, stats, transactions
from tiered._core.parts import Part, Services
from tiered._core.reading.freshness import AWAITED, RELOADING
from tiered._core.reading.limits import Permits
from tiered._core.reading.request import Request
from tiered._core.space import Space

# For a namespace: reloads at a time, and keys that wait. Past that, a later read starts the reload.
MAX_RELOADS = 8
MAX_WAITING = 1024
_BACKOFF = 1.0

Read = Callable[[Request], Awaitable[object]]


class _Awaited(Signal):
    """A reload that callers wait for, until a time."""

    __slots__ = ("error", "request", "skips", "starter", "until")

    def __init__(self, starter: Request, until: float, *, skips: bool) -> None:
        super().__init__()
        self.starter = starter
        self.until = until
        self.skips = skips
        # One of these at its end, unless it could not run.
        self.request: Request | None = None
        self.error: Exception | None = None


class Reloads(Part):
    def __init__(self, node: Services, space: Space) -> None:
        super().__init__(node)
        self._space = space
        self._own_lock = new_lock()
        # No pool of threads bounds the async ones.
        longest = space.settings.max_load_time
        self._permits = Permits(node.clock, node.health, longest, MAX_RELOADS, MAX_RELOADS)
        self._workers = Workers("reload", MAX_RELOADS, MAX_WAITING)
        # The running reloads that skipped the queue, oldest first, and their threads.
        self._skippers: dict[_Awaited, None] = {}
        self._skippers_workers = Workers("reload", MAX_WAITING, MAX_WAITING)
        # The keys with a reload under way or backing off, and until when at most.
        self.busy: dict[str, float] = {}
        self._awaited: dict[str, _Awaited] = {}
        # The keys whose reload could not run to its end: the next caller loads them itself.
        self.cut_short: dict[str, None] = {}

    def start(
        self, origin: Request, due: list[str], read: Read, awaited: _Awaited | None = None
    ) -> list[str]:
        """Returns the keys that it took on."""
        close_lost_tasks()
        now = self._clock.now()
        if not any(self.busy.get(text, now) <= now for text in due) or origin.writing():
            return []
        with self._own_lock:
            if len(self.busy) >= MAX_WAITING:
                self.busy = {text: end for text, end in self.busy.items() if end > now}
            texts = [text for text in due if self.busy.get(text, now) <= now]
            if not texts or len(self.busy) >= MAX_WAITING:
                return []
            # With a deadline, as a task is lost without a word when its loop is dropped.
            self.busy.update(dict.fromkeys(texts, now + self._space.settings.max_load_time))
            if awaited:
                self._awaited.update(dict.fromkeys(texts, awaited))
        variables = contextvars.copy_context()
        variables.run(transactions.OPEN.set, ())
        variables.run(loads.LOADING.set, None)
        contexts = {text: text + origin.context_of(text) for text in texts}
        flow = partial(self._run, origin=origin, contexts=contexts, read=read, awaited=awaited)
        workers = self._skippers_workers if awaited and awaited.skips else self._workers
        if not origin.runtime.blocking:
            self._host.spawn(partial(flow, origin.runtime), variables, None)
        elif not workers.submit(lambda: variables.run(drive, flow(origin.runtime))):
            self._finish(texts, _BACKOFF, awaited)
        return texts

    async def settle(self, request: Request, read: Read) -> dict[str, Exception]:
        """Reload the deferred keys, and answer each with what there is after `soft_timeout`.

        Returns the errors that came in time. Any other key left unanswered starts over.
        """
        texts, request.deferred = request.deferred or [], None
        for text in texts:
            del request.answers[text]
        now, timeout = self._clock.now(), self._space.settings.soft_timeout or 0
        with self._own_lock:
            left = sum(each.until <= now for each in islice(self._skippers, MAX_RELOADS))
        mine, errors = (
            _Awaited(request, now + timeout, skips=timeout > 0 and left < MAX_RELOADS),
            {},
        )
        started = self.start(request, texts, read, mine)
        reloads = {text: self._awaited.get(text) for text in texts} | dict.fromkeys(started, mine)
        for text, reload in reloads.items():
            if error := await self._follow(request, text, reload):
                errors[text] = error
        return errors

    async def _follow(
        self, request: Request, text: str, reload: _Awaited | None
    ) -> Exception | None:
        if reload is None and text not in self.busy:
            return None  # It has just ended, or could not begin.
        if reload is None or not (
            await request.runtime.wait(reload, reload.until - self._clock.now())
        ):
            request.answer_stale(text)
        elif reload.error:
            return reload.error
        elif reload.request and reload.starter is request and not request.is_input:
            # Others read it from the tiers: they need a copy of their own, its tags or its context.
            answer = reload.request.answers.get(text)
            if answer and not answer.context:
                answer.how = stats.REDIS_HIT if answer.source == "redis" else stats.MISS
                request.answers[text] = answer
        return None

    def loaded(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.cut_short.pop(text, None)

    async def _run(
        self,
        runtime: Runtime,
        origin: Request,
        contexts: dict[str, str],
        read: Read,
        awaited: _Awaited | None,
    ) -> None:
        """`contexts`: by key, its text followed by the context that its old value was made in."""
        space, texts, pause = self._space, [*contexts], 0.0
        keys = {text: origin.query.keys[text] for text in texts}
        mode, suffix = AWAITED if awaited else RELOADING, origin.query.suffix or ""
        query = replace(origin.query, keys=keys, mode=mode, suffix=suffix, paused=False)
        request = Request(runtime, origin.timeout, self._spaces, space, query)
        try:
            if context.suffix_for(space, self._spaces, query.loader) != suffix or not all(
                context.holds_for(self._spaces, each) for each in contexts.values()
            ):
                self._leave_to_callers(texts)  # Its context is one that a worker does not get.
            elif await self._read(request, read, awaited) and awaited:
                awaited.request = request
            space.reported.discard("reload_failed")
        except (Exception, SystemExit) as error:  # SystemExit would end the caller's loop.
            pause = self._failed(error.args[0] if type(error) is Carried else error, awaited)
        except BaseException:
            # Where each call has a loop of its own, no reload would ever finish.
            pause = _BACKOFF
            self._leave_to_callers(texts)
            raise
        finally:
            self._finish(texts, pause, awaited)

    async def _read(self, request: Request, read: Read, awaited: _Awaited | None) -> bool:
        """Whether it ran. It leaves the answers in the request."""
        try:
            if awaited and awaited.skips:
                with self._own_lock:
                    self._skippers[awaited] = None
            elif not await self._permits.enter(request):
                return False
            if self._health.closed:
                return False
            await read(request)
        finally:
            self._permits.leave(request)
        return True

    def _failed(self, error: BaseException, awaited: _Awaited | None) -> float:
        """Tell the callers if they still wait, or else the log. Returns how long to back off."""
        if awaited and isinstance(error, Exception) and not isinstance(error, Overloaded):
            if self._space.coder.absence(error):
                return 0.0
            awaited.error = error
            if self._clock.now() < awaited.until:
                return 0.0
        # Only the type: the text of a database's error may hold a password.
        message = f"a background reload raised {type(error).__name__}; the old value stands in"
        self._space.report_once("reload_failed", message)
        return _BACKOFF

    def _leave_to_callers(self, texts: list[str]) -> None:
        with self._own_lock:
            self.cut_short.update(dict.fromkeys(texts))
            for text in list(self.cut_short)[: -self._space.settings.local_size]:
                self.cut_short.pop(text, None)

    def _finish(self, texts: list[str], pause: float, awaited: _Awaited | None) -> None:
        with self._own_lock:
            for text in texts:
                if pause:
                    self.busy[text] = self._clock.now() + pause
                else:
                    self.busy.pop(text, None)
                if self._awaited.get(text) is awaited:
                    self._awaited.pop(text, None)
            if awaited:
                self._skippers.pop(awaited, None)
        if awaited:
            awaited.fire()

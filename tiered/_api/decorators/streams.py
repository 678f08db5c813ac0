"""Cached generators: the first caller's items are recorded, and later callers get a replay.

The entry is the list of the items. It is stored only if the generator ran to its end, returned
nothing, was only ever asked for its next item, and its arguments and context stayed as they were.

Where loads may run detached, an async generator is recorded in a task of its own. If its caller
leaves, that task reads it to the end.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from tiered._api.decorators.stream_task import StreamTask
from tiered._api.paused import PausedRead
from tiered._base.errors import EncodeError
from tiered._base.interrupts import suppress_failure
from tiered._base.runtime import ASYNC, Runtime, Signal
from tiered._core import inputs, loads, transactions
from tiered._core.context import plain, seen_by
from tiered._core.local.tier import MISS
from tiered._core.reading.request import Query
from tiered._values.limits import MAX_BYTES

_SCALARS = frozenset({str, bytes, int, float})


def _collect(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    return list(function(*args, **kwargs))


async def _acollect(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    return [item async for item in function(*args, **kwargs)]


class Stream:
    """One caller's pass over a generator. The wrapper yields what `start` and `step` return."""

    END: Any = object()

    def __init__(self, cached: Any, call: partial[Any]) -> None:
        self._cached = cached
        self._call = call
        self._blocking = cached.runtime.blocking
        self._generator: Any = None
        self.returned: Any = None
        # In a replay: the items to come, and how many have been given.
        self._replay: Iterator[Any] | None = None
        self._given = 0
        # In a recording: its read, load, task and tags, and copies of the items with their size.
        self._read: PausedRead | None = None
        self._load: loads.Load | None = None
        self._task: StreamTask | None = None
        self._tags: tuple[str, ...] = ()
        self._items: list[Any] = []
        self._size = 0
        # The call's key, and its name when the recording began.
        self._key: Any = None
        self._first_name: str | None = None
        self._contexts: list[str] = []

    async def start(self, refresh: bool) -> Any:
        if refresh:
            await self._cached.invalidate(self._call)
        flow = self._cached.load_call(None, self._call, self._begin_read)
        if flow and (items := await flow) is not MISS:
            self._begin_replay(items)
        return await self.step(None, None)

    async def step(self, sent: Any, thrown: BaseException | None) -> Any:
        """The next item, or END."""
        try:
            return await (self._task.step if self._task else self._step)(sent, thrown)
        finally:
            if self._load and loads.LOADING.get():
                # A loader that reads this stream depends on it at once, as it may stop early.
                tags = self._tags + inputs.tags_of(self._load.inputs, 1)
                loads.depends_on(self._load.spaces, tags)

    async def close(self) -> None:
        if self._task is None:
            return await self._close()
        if self._load and self._load.flight:
            self._load.flight.task = 0  # The caller's task may now wait for it, as any other.
        return self._task.leave()

    async def _step(self, sent: Any, thrown: BaseException | None) -> Any:
        if sent is not None or thrown is not None:
            self._stop_recording()
            if self._replay is not None:  # Only the generator knows what it makes of that.
                self._replay = None
                for _ in range(self._given):
                    await self._advance(None, None)
        if self._replay is not None:
            self._given += 1
            return next(self._replay, self.END)
        if self._read is None:
            return await self._advance(sent, thrown)
        item = self.END
        try:
            item = await self._record(self._read)
        finally:
            if item is self.END:  # After an error too, which must not pass for the items' end.
                self._stop_recording()
        return item

    async def _finish_alone(self) -> None:
        """After the caller has left. It gives up on an endless one at `max_load_time`."""
        now = self._cached.namespace._node.clock.now
        deadline = now() + self._cached.space.settings.max_load_time
        with suppress_failure():  # No caller is left to tell. One who waits runs it anew.
            while self._read and now() < deadline:
                await self._step(None, None)
                await ASYNC.wait(Signal(), 0)  # The generator itself may never await.
        with suppress_failure():
            await self._close()

    async def _close(self) -> None:
        self._stop_recording()
        if self._generator is not None:
            self._generator.close() if self._blocking else await self._generator.aclose()

    async def _begin_read(
        self,
        runtime: Runtime,
        name: str,
        memo_key: Hashable,
        key: Any,
        call: partial[Any],
        tags: tuple[str, ...] | None = None,
        unless: Callable[[Any], object] | None = None,
    ) -> Any:
        namespace, space = self._cached.namespace, self._cached.space
        if (items := space.local.hit(memo_key)) is not MISS:
            return items
        # For reloads in the background. As a `partial`, it shows the sessions among the arguments.
        collect = _collect if self._blocking else _acollect
        loader = partial(collect, call.func, *call.args, **call.keywords)
        query = Query({name: key}, {name: memo_key}, loader, tags={name: tags} if tags else {})
        query.unless = unless
        self._tags = (*space.as_inputs([plain(name)]), *(tags or ()), *space.tags_of(key, None))
        self._read = PausedRead(namespace._reader, runtime, query)
        if (items := await self._read.begin()) is MISS:
            self._key = key
            self._first_name = self._name()
            with self._read:
                self._load = next(loads.running())
            node = namespace._node
            is_tied = self._blocking or transactions.open_on(node.spaces)
            if space.settings.detaches_loads and not is_tied:
                steps = self._step, self._finish_alone, self._stop_recording
                self._task = StreamTask(node.host, *steps)
        return items

    def _name(self) -> str | None:
        """By the arguments as they are now: the caller may change them between two items."""
        identifier = self._cached.identifier
        with suppress_failure():
            return str(identifier.identify(self._call, [(self._key, self._call)], "")[0])
        return None

    def _begin_replay(self, items: object) -> None:
        """An absent replays as empty. If `set` or a fallback gave no list, the generator runs."""
        self._stop_recording()
        if items is None or isinstance(items, list | tuple):
            self._replay = iter(items or ())

    async def _record(self, read: PausedRead) -> Any:
        try:
            with read:
                item = await self._advance(None, None)
        except Exception as error:
            if self._items:  # It is too late for a stale value, and an absent has no items.
                raise
            self._begin_replay(await read.fail(error))
            return await self._step(None, None)
        if self._load and self._has_moved(self._load):
            self._cached.report_uncached("its context changed between two items")
            self._stop_recording()
        elif item is not self.END:
            self._keep(item)
        elif self._name() != self._first_name:
            self._cached.report_uncached("an argument changed while it ran. Pass it a copy")
        elif self.returned is None:
            await read.finish(self._items)
        return item

    def _has_moved(self, load: loads.Load) -> bool:
        """Whether this step had another tenant, language or time zone than the call began with."""
        before, now = self._contexts, seen_by(load)
        self._contexts = now
        return bool(now) and (now[: len(before)] != before or now != load.caller.run(seen_by, load))

    def _keep(self, item: Any) -> None:
        """A copy, since the caller or the generator may change the item before the end."""
        try:
            if type(item) in _SCALARS:
                size = sys.getsizeof(item)
            else:
                _, held, thaw, size = self._cached.space.coder.pack([item])
                [item] = thaw(held) if thaw else held
            self._size += size
            if self._size > MAX_BYTES:
                raise EncodeError(f"its items take more than {MAX_BYTES >> 20} MiB")
            self._items.append(item)
        except EncodeError as error:
            self._cached.report_uncached(str(error))
            self._stop_recording()

    def _stop_recording(self) -> None:
        if read := self._read:
            self._read, self._items = None, []
            read.close()

    async def _advance(self, sent: Any, thrown: BaseException | None) -> Any:
        if self._generator is None:
            self._generator = self._call()
        generator = self._generator
        try:
            if self._blocking:
                return generator.send(sent) if thrown is None else generator.throw(thrown)
            return await (generator.asend(sent) if thrown is None else generator.athrow(thrown))
        except StopIteration if self._blocking else StopAsyncIteration as stop:  # noqa: B030
            self.returned = getattr(stop, "value", None)
            return self.END

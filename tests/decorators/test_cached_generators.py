"""A cached generator behaves as the plain one, and runs to its end only once."""

import asyncio
import dataclasses
import functools
import inspect
import itertools
import random
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import SimpleNamespace

import anyio
import probe
import pytest
from support import eventually

ENDINGS = ["well", "well", "error", "early error", "absent", "returned"]


class Missing(Exception):
    status_code = 404


def script(ending):
    """Reuses its item, answers what it is sent and thrown, and ends in the given way."""
    item = {"seen": []}
    if ending == "early error":
        raise ValueError(ending)
    for item["number"] in range(3):
        try:
            item["seen"].append((yield item))
        except KeyError:
            item["seen"].append("thrown")
    if ending in ("error", "absent"):
        raise ValueError(ending) if ending == "error" else Missing()
    return "result" if ending == "returned" else None


async def async_script(ending):
    source, ask = script(ending), ("send", None)
    while True:
        await asyncio.sleep(0)
        try:
            item = getattr(source, ask[0])(ask[1])
        except StopIteration:
            return
        try:
            ask = "send", (yield item)
        except KeyError as error:
            ask = "throw", error


async def play(function, seed):
    """What a caller sees who starts, steps, disturbs and abandons several streams at once."""
    chance, streams, seen = random.Random(seed), [], []
    ending = chance.choice(ENDINGS)
    for _ in range(40):
        if not streams or chance.random() < 0.15:
            streams.append(function(ending))
        stream = chance.choice(streams[-2:])
        asks = [("send", None)] * 20 + [("send", 1), ("throw", KeyError()), ("close",)]
        verb, *given = chance.choice(asks)
        try:
            if inspect.isasyncgen(stream):
                seen.append(repr(await getattr(stream, f"a{verb}")(*given)))
            else:
                seen.append(repr(getattr(stream, verb)(*given)))
        except Exception as error:
            seen.append(repr(error))
            streams.remove(stream)
    for stream in streams:
        await stream.aclose() if inspect.isasyncgen(stream) else stream.close()
    return seen


@pytest.mark.parametrize(
    ("plain", "settings"), [(script, {}), (async_script, {}), (async_script, {"soft_timeout": 1})]
)
def test_it_behaves_as_the_plain_generator(cache, plain, settings):
    function = cache.cached(**settings)(plain)

    async def main():
        for seed in range(150):
            assert await play(function, seed) == await play(plain, seed), seed
            if seed % 2:
                await cache.namespace(f"{__name__}.{plain.__name__}").aclear()

    asyncio.run(main())
    assert cache.stats().local_hits > 50
    assert inspect.isgeneratorfunction(function) == inspect.isgeneratorfunction(plain)
    with pytest.raises(TypeError, match="missing 1 required"):
        function()


@dataclasses.dataclass
class Word:
    text: str


def test_items_come_as_they_are_made_and_reach_other_nodes(server, node, calls):
    def words(topic: str) -> Iterator[Word]:
        for text in "green", topic:
            calls.append(text)
            yield Word(text)

    caches = node(server.url), node(server.url)
    here, there = (cache.namespace("words").cached(words) for cache in caches)
    stream = here("tea")
    next(stream).text = "changed"
    assert calls == ["green"]
    assert list(stream) == [Word("tea")]
    assert list(there("tea")) == list(here("tea")) == [Word("green"), Word("tea")]
    assert len(calls) == 2
    assert there.invalidate("tea")
    assert list(there("tea")) == list(there.refresh("tea")) == list(there("tea"))
    assert len(calls) == 6


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_tasks_share_one_run_and_take_over_from_a_cancelled_one(cached, calls, backend):
    @cached
    async def words(topic):
        calls.append(topic)
        yield topic
        await anyio.sleep(60 if len(calls) == 1 else 0)
        yield "end"

    async def read(into):
        into.append([word async for word in words("tea")])

    async def main():
        answers = []
        async with anyio.create_task_group() as patient, anyio.create_task_group() as impatient:
            impatient.start_soon(read, answers)
            await anyio.to_thread.run_sync(eventually, lambda: calls)
            for _ in range(3):
                patient.start_soon(read, answers)
            await anyio.wait_all_tasks_blocked()
            impatient.cancel_scope.cancel()
        assert (answers, len(calls)) == ([["tea", "end"]] * 3, 2)
        assert await words.invalidate("tea") is True

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("leaves", ["cancelled", "closes"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_detached_stream_outlives_its_caller(cache, calls, backend, leaves, fails):
    @cache.cached(soft_timeout="1s")
    async def words(topic):
        calls.append(topic)
        with anyio.fail_after(60):  # It has to end in the task that began it.
            yield topic
            await gate.wait()
            if fails and len(calls) == 1:
                raise OSError
            yield "end"

    async def main():
        nonlocal gate
        gate, stream = anyio.Event(), words("tea")
        assert await anext(stream) == "tea"
        with anyio.move_on_after(0.01):
            await (anext(stream) if leaves == "cancelled" else stream.aclose())
        gate.set()
        assert [word async for word in words("tea")] == ["tea", "end"]  # A retry, in this task.
        assert len(calls) == 1 + fails

    gate = None
    anyio.run(main, backend=backend)


def test_an_endless_detached_stream_is_closed_at_max_load_time(cache):
    @cache.cached(rebuild="background", max_load_time="50ms")
    async def numbers():
        try:
            for number in itertools.count():
                yield number
        finally:
            closed.set()

    async def main():
        stream = numbers()
        await anext(stream), await stream.aclose()
        await asyncio.wait_for(closed.wait(), 5)

    closed = asyncio.Event()
    asyncio.run(main())
    assert cache.stats().local_entries == 0


def test_a_thread_takes_over_from_a_stream_that_is_dropped(ns):
    numbers, answers = ns.cached(lambda count: (yield from range(count))), []
    stream = numbers(3)
    next(stream)
    waiter = threading.Thread(target=lambda: answers.extend(numbers(3)))
    waiter.start()
    eventually(lambda: probe.waiting_callers(ns, 3))
    del stream
    waiter.join()
    assert answers == ns.get(3) == [0, 1, 2]


def test_a_stream_that_is_invalidated_on_its_way_is_not_stored(ns):
    numbers = ns.cached(lambda count: (yield from range(count)))
    stream = numbers(3)
    next(stream)
    numbers.invalidate(3)
    assert (list(stream), ns.get(3)) == ([1, 2], None)


def test_what_it_reads_is_its_input_and_that_of_a_loader_that_stops_early(cache):
    rows, kept = {1: 10}, []
    price = cache.namespace("prices").cached(lambda id: rows[id])

    @cache.cached(name="offers")
    def offers():
        yield price(1)
        yield 0

    @cache.cached(name="first")
    def first():
        kept.append(offers())
        return next(kept[-1])

    assert (first(), list(offers())) == (10, [10, 0])
    for rows[1] in 11, 12:
        price.invalidate(1)
        kept.clear()
        assert first() == rows[1]
        assert list(offers()) == [rows[1], 0]


@pytest.mark.parametrize("item", [b"x" * 2**20, threading.Lock()], ids=["large", "uncacheable"])
def test_what_cannot_be_stored_still_streams(ns, caplog, item):
    endless = ns.cached(lambda: (yield from itertools.repeat(item)))
    stream = endless()
    assert all(each is item for each in itertools.islice(stream, 100))
    assert "was not cached" in caplog.text
    assert ns.get_or_load((), lambda key: []) == []


@pytest.mark.parametrize("finish", [iter, list])
def test_a_generator_below_a_plain_wrapper(cached, calls, finish):
    def numbers(count: int) -> Iterator[int]:
        calls.append(count)
        yield from range(count)

    function = cached(functools.wraps(numbers)(lambda *args: finish(numbers(*args))))
    assert [list(function(2)) for _ in range(4)] == [[0, 1]] * 4
    assert (len(calls), inspect.isgenerator(function(2))) == (2, finish is iter)


def test_a_reload_in_the_background_reads_it_to_the_end(cache, calls):
    @cache.cached(name="counts", ttl="30ms", rebuild="background")
    def counts():
        calls.append(1)
        yield len(calls)

    assert list(counts()) == [1]
    eventually(lambda: list(counts()) > [1])


def test_a_stream_whose_argument_changes_on_its_way_is_not_stored(cache, calls, caplog):
    @cache.cached(name="echo")
    def echo(words):
        calls.append(1)
        yield from words

    stream = echo(words := ["green"])
    assert next(stream) == "green"
    words.append("tea")
    assert list(stream) == ["tea"]
    assert "an argument changed" in caplog.text
    assert [list(echo(["green"])), list(echo(["green"])), len(calls)] == [["green"], ["green"], 2]


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("holder", ["variable", "attribute"])
def test_a_stream_that_is_read_on_in_another_context_is_not_stored(cache, calls, declared, holder):
    variable, state = ContextVar("tenant"), SimpleNamespace()
    get, become = variable.get, variable.set
    if holder == "attribute":
        get, become = lambda: state.name, functools.partial(setattr, state, "name")
    names = cache.namespace("names", vary_by=get)

    @cache.namespace("lines", vary_by=get if declared else None).cached
    def lines():
        calls.append(1)
        for _ in range(2):
            yield get() if declared else names.get_or_load(1, lambda _: get())

    become("north")
    stream = lines()
    assert next(stream) == "north"
    become("south")
    assert list(stream) == ["south"]
    for tenant in ["north", "south"] * 2:
        become(tenant)
        assert list(lines()) == [tenant] * 2
    assert len(calls) == 3

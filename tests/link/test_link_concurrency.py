import asyncio
import gc
import random
import select
import warnings

import anyio
import pytest
from linking import SHORT, asend, blocked, output_of, send, start_program, subscribe
from support import eventually

from tiered._base.budget import NoReply, Unavailable
from tiered._store.link.connect import connect

PING = ("PING",)


async def echo(link, word):
    assert await asend(link, ("ECHO", word), ("ECHO", word)) == [b"%d" % word] * 2


async def echoes(link, words):
    async with anyio.create_task_group() as group:
        for word in words:
            group.start_soon(echo, link, word)


def test_the_sends_of_one_turn_share_a_round_trip(proxy, link_to, backend):
    link = link_to(proxy.url, max_connections=1)  # A second one's handshake would count.
    send(link, PING)
    for round_trips in (2, 1):  # At first, one task takes itself to be alone.
        before = proxy.round_trips
        anyio.run(echoes, link, range(200), backend=backend)
        assert proxy.round_trips == before + round_trips


def test_threads_and_many_loops_share_a_small_pool(server, link_to, threads):
    link = link_to(server.url, max_connections=2)

    def work(number):
        for word in range(number * 1000, number * 1000 + 100, 10):
            assert send(link, ("ECHO", word)) == [b"%d" % word]
            backend = ("asyncio", "trio")[number % 2]
            anyio.run(echoes, link, range(word, word + 10), backend=backend)

    list(threads.map(work, range(8)))
    assert link.counters.opened <= 2


def test_a_cancelled_sender_harms_no_other(proxy, link_to, backend):
    link = link_to(proxy.url)
    send(link, PING)
    scopes, answers = [], []

    async def ask(word):
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await echo(link, word)
            answers.append(word)

    async def main():
        await echoes(link, range(3))  # So that the next ones all share a round trip.
        with proxy.hold_reply(to=b"ECHO") as hold:
            async with anyio.create_task_group() as group:
                for word in range(50):
                    group.start_soon(ask, word)
                await anyio.to_thread.run_sync(hold.wait)
                scopes[0].cancel()

    anyio.run(main, backend=backend)
    assert len(answers) == 49


def test_cancellation_at_any_await_mixes_up_and_leaks_nothing(server, link_to, backend):
    link, chance = link_to(server.url, max_connections=1), random.Random(1)

    async def cancelled_after(turns, word):
        async with anyio.create_task_group() as group:
            group.start_soon(echo, link, word)
            for _ in range(turns):
                await anyio.sleep(0)
            group.cancel_scope.cancel()

    async def main():
        for start in range(0, 600, 6):
            async with anyio.create_task_group() as group:
                for word in range(start, start + 5):
                    group.start_soon(cancelled_after, chance.randrange(8), word)
                if start % 12:
                    group.start_soon(echo, link, start + 5)

    anyio.run(main, backend=backend)
    assert send(link, ("ECHO", "last")) == [b"last"]
    eventually(lambda: server.info("INFO", "clients")["connected_clients"] == "2")


def test_every_task_of_a_batch_hears_of_an_outage(server, link_to, backend):
    link, errors = link_to(server.url), []
    send(link, PING)
    server.freeze()

    async def ask():
        with pytest.raises(Unavailable) as caught:
            await asend(link, PING, timeout=SHORT)
        errors.append(caught.value)

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(ask)

    anyio.run(main, backend=backend)
    assert len(set(map(id, errors))) == 5


def test_the_loop_runs_while_a_connection_opens(proxy, link_to, backend):
    async def main():
        with proxy.hold_request(b"HELLO") as hold:
            async with anyio.create_task_group() as group:
                group.start_soon(echo, link_to(proxy.url), 1)
                await anyio.to_thread.run_sync(hold.wait)
                hold.release()

    anyio.run(main, backend=backend)
    assert proxy.connections == 1


def test_a_loop_closed_in_mid_call_gives_its_connection_up(server, link_to):
    link, loop = link_to(server.url, max_connections=1), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)

    async def abandon():
        tasks = [loop.create_task(asend(link, ("BLPOP", "gate", 0))) for _ in range(2)]
        while not blocked(server):
            await asyncio.sleep(0)
        return len(tasks)

    loop.run_until_complete(abandon())
    loop.close()
    gc.collect()
    assert send(link, PING) == [b"PONG"]


def test_a_system_without_poll(server, link_to, threads, monkeypatch):
    monkeypatch.delattr(select, "poll")
    link, value = link_to(server.url), b"x" * 8_000_000
    heard = threads.submit(subscribe(link).receive)
    assert send(link, ("ECHO", value), ("PUBLISH", "news", "hello")) == [value, 1]
    assert heard.result(10) == b"hello"
    server.freeze()
    with pytest.raises(Unavailable):
        send(link, PING, timeout=SHORT)


def test_a_loop_that_cannot_watch_sockets(server):
    source = """
        import asyncio
        class LikeProactor(asyncio.SelectorEventLoop):
            def add_reader(self, *arguments):
                raise NotImplementedError
            add_writer = add_reader
        with asyncio.Runner(loop_factory=LikeProactor) as runner:
            print(len(runner.run(asend(link, ("ECHO", b"x" * 8_000_000)))[0]))
        link.close()
    """
    assert output_of(start_program(source, server.url)) == "8000000"


def test_closing_wakes_listeners_and_callers(server, link_to, threads):
    link = link_to(server.url)
    first, second = subscribe(link), subscribe(link)
    listening = [threads.submit(each.receive) for each in (first, second)]
    caller = threads.submit(send, link, ("BLPOP", "gate", 0))
    eventually(lambda: blocked(server))
    first.close()
    assert isinstance(listening[0].exception(10), Unavailable)
    link.close()
    assert isinstance(listening[1].exception(10), Unavailable)
    assert isinstance(caller.exception(10), NoReply)
    eventually(lambda: server.info("INFO", "clients")["connected_clients"] == "1")
    with pytest.raises(NoReply):
        send(link, PING)


def test_a_dropped_link_closes_its_sockets_quietly(server):
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        send(connect(server.url, {}), PING)
        eventually(lambda: [gc.collect(), server.info()["connected_clients"]][1] == "1")
    assert not [each for each in caught if str(server.port) in str(each.message)]


def test_exit_does_not_wait_for_a_frozen_server(server):
    server.freeze()
    source = """
        call = Budget(BLOCKING, 600)
        call.left = 0.05
        try:
            drive(link.send(call, commands(("PING",))))
        except NoReply:
            print("gave up")
    """
    assert output_of(start_program(source, server.url)) == "gave up"

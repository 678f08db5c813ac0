"""Children forked as uWSGI does it: in C, with no hook run and `threading` never told."""

import pytest
from linking import output_of, start_program
from servers import SentinelGroup

FORK = """
        import ctypes, gc, os, signal, threading, traceback
        from tiered._base.budget import Unavailable

        def in_child(work):
            if not (child := ctypes.PyDLL(None).fork()):
                signal.alarm(20)
                try:
                    work()
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def client_id():
            return send(link, ("CLIENT", "ID"))[0]

        def ends(subscription):
            try:
                subscription.receive()
            except Unavailable:
                return True
"""


@pytest.mark.parametrize("told", [True, False])
def test_a_child_neither_uses_nor_ends_the_parents_connections(proxy, told):
    source = f"""{FORK}
        mine, subscription = client_id(), subscribe(link)
        unused = subscribe(link, b"other")
        send(link, ("PUBLISH", "news", "first"))

        def work():
            if {told}:
                link.after_fork()
            assert ends(subscription)
            subscription.close()
            assert client_id() != mine
            send(link, ("PUBLISH", "news", "second"))
            link.close()

        in_child(work)
        in_child(link.close)
        send(link, ("PUBLISH", "other", "third"))
        print(subscription.receive(), subscription.receive(), unused.receive(), client_id() == mine)
        link.close()
    """
    assert output_of(start_program(source, proxy.url)) == "b'first' b'second' b'third' True"
    assert proxy.connections == 4


def test_a_child_does_not_finish_its_parents_round_trip(server):
    source = f"""{FORK}
        import asyncio
        mine = client_id()

        async def main():
            budget = Budget(ASYNC, AMPLE)
            flow = link.deliver(budget, commands(("CLIENT", "ID")))

            if waited := flow.send(None):
                waited.set_result(None)
            # The child goes on from the same wait, as a loop that outlives the fork would.
            budget.runtime = BLOCKING
            in_child(lambda: print(drive(flow) == [mine], flush=True))
            print(drive(flow) == [mine])

        asyncio.run(main())
        link.close()
    """
    assert output_of(start_program(source, server.url)).split() == ["False", "True"]


@pytest.fixture(params=["server", "sentinel", "cluster"])
def url(request):
    if request.param == "sentinel":
        with SentinelGroup() as group:
            yield group.url
    else:
        yield request.getfixturevalue(request.param).url


def test_a_child_works_although_the_parents_threads_held_every_lock(url):
    source = f"""{FORK}
        survey(link), send(link, ("SET", "k", 1))
        subscription = subscribe(link)
        kinds = type(threading.Lock()), type(threading.RLock())
        locks = {{
            value
            for each in gc.get_objects()
            if type(each).__module__.startswith("tiered._store.link")
            for value in getattr(each, "__dict__", {{}}).values()
            if isinstance(value, kinds)
        }}
        assert len(locks) >= 4
        held, forked = threading.Event(), threading.Event()

        def hold():
            for lock in locks:
                lock.acquire()
            held.set()
            forked.wait()
            for lock in locks:
                lock.release()

        def work():
            link.after_fork()
            assert ends(subscription)
            subscription.close()
            opened = link.counters.opened
            survey(link)
            assert send(link, ("GET", "k")) == [b"1"]
            assert link.counters.opened > opened
            own = subscribe(link)
            send(link, ("PUBLISH", "news", "hello"))
            assert own.receive() == b"hello"
            link.close()

        threading.Thread(target=hold).start()
        held.wait()
        in_child(work)
        forked.set()
        print(subscription.receive(), send(link, ("GET", "k")), link.counters.resent)
        link.close()
    """
    assert output_of(start_program(source, url)) == "b'hello' [b'1'] 0"

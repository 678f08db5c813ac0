"""Nothing that the rig starts outlives its owner, and nothing ends early."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support import eventually

from tiered._rig import RedisServer
from tiered._rig.sandbox import Sandbox


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


OWNER = """
import os, sys
from tiered._rig import RedisServer

server = RedisServer().start()
server.restart()
server.freeze()
if os.fork():  # The forked child holds copies of the owner's descriptors, and outlives it.
    print(server.port, server.directory, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_frozen_server_goes_when_its_owner_is_killed(kill):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], start_new_session=True, **pipes) as owner:
        port, directory = owner.stdout.readline().split()
        assert listens(port)
        kill(owner.pid, signal.SIGKILL)
        eventually(lambda: not listens(port) and not Path(directory).exists())


FORKER = """
import os, sys
from tiered._rig import Proxy, RedisServer
import redis

with RedisServer() as server, Proxy(server) as proxy:
    if not os.fork():
        sys.exit()
    os.wait()
    print(redis.Redis.from_url(proxy.url).ping())
"""


def test_a_forked_child_that_leaves_the_block_ends_nothing():
    assert subprocess.check_output([sys.executable, "-c", FORKER], text=True) == "True\n"


HOARDER = """
import os, socket, sys
from tiered._rig import Proxy, RedisServer

with RedisServer() as server, Proxy(server) as proxy:
    wire = socket.create_connection((proxy.host, proxy.port), timeout=10)
    wire.sendall(b"PING\\r\\n")
    wire.recv(100)
    child_waits, parent_lives = os.pipe()
    if not os.fork():
        os.close(parent_lives)
        os.read(child_waits, 1)
        os._exit(0)
    proxy.close()
    print(wire.recv(100), socket.socket().connect_ex((proxy.host, proxy.port)) != 0)
"""


def test_a_forked_child_keeps_no_connection_of_a_proxy_open():
    assert subprocess.check_output([sys.executable, "-c", HOARDER], text=True) == "b'' True\n"


def test_a_server_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor() as pool:
        server = pool.submit(lambda: RedisServer().start()).result()
    try:
        assert server.client().ping()
    finally:
        server.close()
    assert not listens(server.port)
    assert not server.directory.exists()


def test_a_sandbox_ends_the_children_of_a_process_that_has_died():
    ours, theirs = socket.socketpair()
    with ours, closing(Sandbox()) as sandbox:
        with theirs:
            sandbox.spawn(["sh", "-c", "sleep 20 & echo $$"], pass_fds=[theirs.fileno()])
        os.waitid(os.P_PID, int(eventually(sandbox.log)), os.WEXITED | os.WNOWAIT)
        sandbox.stop()
        ours.settimeout(10)
        assert ours.recv(1) == b""  # The orphan held the other end.


def test_postgres_gives_each_test_an_empty_database(postgres):
    for database in (postgres.create_database(), postgres.create_database()):
        with postgres.connect(database) as connection:
            connection.execute("CREATE TABLE once (id int)")
            assert connection.execute("SHOW fsync").fetchone() == ("off",)

import socket

import pytest
import redis
import trustme
from proxies import Proxy
from servers import RedisServer, Tls

from tiered._base.errors import TieredError


def test_a_killed_server_refuses_and_comes_back_empty_at_the_same_address(server):
    client = server.client()
    client.set("key", "value")
    server.snapshot()
    server.kill()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((server.host, server.port))
    server.start()
    assert server.client().dbsize() == 0


def test_a_dead_server_keeps_its_port(server):
    server.kill()
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.bind((server.host, server.port))


def test_a_restart_from_a_snapshot_rolls_back(server):
    server.call("SET", "key", "old")
    snapshot = server.snapshot()
    server.call("SET", "key", "new")
    server.restart(snapshot)
    assert server.call("GET", "key") == "old"


def test_a_frozen_server_is_silent_until_it_thaws(server):
    server.call("SET", "key", "value")
    server.freeze()
    assert not server.running
    with pytest.raises(redis.TimeoutError):
        server.client(socket_timeout=0.05).ping()
    server.thaw()
    assert server.running
    assert server.call("GET", "key") == "value"


def test_a_running_server_is_not_started_twice(server):
    with pytest.raises(TieredError, match="already running"):
        server.start()


@pytest.mark.parametrize(
    ("options", "start_of_url"),
    [
        ({}, "redis://127.0.0.1:"),
        ({"host": "::1"}, "redis://[::1]:"),
        ({"unix": True}, "unix:///"),
        ({"password": 'p@ss/"wörd #1'}, "redis://:p%40ss"),
    ],
)
def test_the_url_reaches_the_server_directly_and_through_a_proxy(options, start_of_url):
    with RedisServer({"maxmemory": "2mb"}, **options) as server, Proxy(server) as proxy:
        assert server.url.startswith(start_of_url)
        for url in (server.url, proxy.url):
            with redis.Redis.from_url(url) as client:
                assert client.info()["maxmemory"] == 2 * 1024 * 1024


def test_tls_with_a_client_certificate(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "the ca.pem")
    bundle = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    bundle.write_to_path(pem := tmp_path / "both.pem")
    with RedisServer(tls=Tls(pem, pem, ca, client_cert=pem)) as server:
        assert server.client().ping()
        anonymous = redis.Redis.from_url(f"rediss://{server.address}", ssl_ca_certs=str(ca))
        with anonymous, pytest.raises(redis.ConnectionError):
            anonymous.ping()


def test_a_server_may_shut_the_default_user_out():
    with RedisServer({"user": ["default off", "app on >secret ~* +@all"]}) as server:
        assert server.client(username="app", password="secret").ping()
        with pytest.raises(redis.AuthenticationError):
            server.client().ping()


def test_a_bad_directive_is_named_and_nothing_is_left():
    server = RedisServer({"no-such-directive": 1})
    with pytest.raises(TieredError, match="no-such-directive"), server:
        pass
    assert not server.directory.exists()


@pytest.mark.parametrize(
    ("chosen", "cause"), [("", "no redis-server or valkey-server"), ("nowhere", "is 'nowhere'")]
)
def test_a_missing_server_says_how_to_get_one(monkeypatch, tmp_path, chosen, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TIERED_REDIS_SERVER", chosen)
    with pytest.raises(TieredError, match=f"{cause}.*apt install redis-server"):
        RedisServer()

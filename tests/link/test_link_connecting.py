import socket
import threading
from contextlib import contextmanager

import pytest
from linking import SHORT, attempt, blocked, send, subscribe
from redis.credentials import CredentialProvider
from servers import RedisServer
from support import eventually

from tiered._base.budget import NoReply, Unavailable

PING = ("PING",)


def misconfiguration(link, *words):
    error = attempt(link, words or PING)
    assert isinstance(error, Unavailable)
    assert error.misconfigured, error
    assert "hunter2" not in repr(error)
    return str(error)


@contextmanager
def impostor(reply):
    """The URL of a server that gives one answer to one connection."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as client:
                client.recv(1000)
                client.sendall(reply)

        threading.Thread(target=answer, daemon=True).start()
        yield f"redis://:hunter2@127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("where", [{"unix": True}, {"host": "::1"}, {"password": "p/@ #?%é"}])
def test_addresses_and_passwords(link_to, where):
    with RedisServer(**where) as server:
        assert send(link_to(server.url), PING) == [b"PONG"]


def test_database_and_client_name(server, link_to):
    url = f"redis://{server.address}"
    link = link_to(f"{url}/3", client_name="shop")
    assert send(link, ("SET", "k", 1), ("CLIENT", "GETNAME")) == [b"OK", b"shop"]
    assert link.database == 3
    assert "db3" in server.info("INFO", "keyspace")
    assert "refused database 99" in misconfiguration(link_to(url, db=99))


def test_connecting_takes_one_round_trip(proxy, link_to):
    send(link_to(f"redis://{proxy.host}:{proxy.port}/1", client_name="shop"), PING)
    assert proxy.round_trips == 2


def test_users_and_wrong_passwords(link_to):
    with RedisServer({"user": ["default off", "app on >right ~* +@all"]}) as server:
        url = server.url
        assert attempt(link_to(url, username="app", password="right"), PING) == b"PONG"
        assert attempt(link_to(f"redis://app@{server.address}", password="right"), PING) == b"PONG"
        assert "WRONGPASS" in misconfiguration(link_to(url, username="app", password="hunter2"))
        assert "wants a password" in misconfiguration(link_to(url))


def test_a_credential_provider_is_asked_for_each_connection(server, link_to):
    class Rotating(CredentialProvider):
        password = "first"

        def get_credentials(self):
            return "app", self.password or {}["hunter2"]

    def rotate(password):
        provider.password = password
        server.call("ACL", "SETUSER", "app", "reset", "on", "+@all", f">{password}")
        server.call("CLIENT", "KILL", "USER", "app")

    provider = Rotating()
    link = link_to(server.url, credential_provider=provider)
    for password in ("first", "second"):
        rotate(password)
        assert send(link, ("ACL", "WHOAMI")) == [b"app"]
    rotate(None)
    assert "credential provider raised KeyError" in misconfiguration(link)


def test_a_denied_command_is_named_from_inside_a_script_too(server, link_to):
    server.call("ACL", "SETUSER", "app", "on", ">hunter2", "~mine", "+eval", "+get", "+publish")
    link = link_to(server.url, username="app", password="hunter2")
    assert "'set'" in misconfiguration(link, "SET", "mine", 1)
    for words in ("'SET', 'mine', 1", "'GET', 'theirs'", "'PUBLISH', 'news', 1"):
        for way in ("call", "pcall"):
            assert "denied" in misconfiguration(link, "EVAL", f"return redis.{way}({words})", 0)
    with pytest.raises(Unavailable, match="'subscribe'") as caught:
        subscribe(link)
    assert caught.value.misconfigured


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"*2\r\n$7\r\nversion\r\n$6\r\n6.0.14\r\n", "too old: it is 6.0.14"),
        (b"-ERR unknown command `HELLO`, with args beginning with: `hunter2`\r\n", "too old"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak"),
    ],
)
def test_an_old_or_foreign_server_is_named(link_to, reply, cause):
    with impostor(reply) as url:
        assert cause in misconfiguration(link_to(url))


def test_the_wrong_scheme_is_named(server, link_to):
    assert "single server" in misconfiguration(link_to(f"redis+cluster://{server.address}"))
    assert "single server" in misconfiguration(link_to(f"redis+sentinel://{server.address}/s"))
    with RedisServer(sentinel=True) as sentinel:
        assert "redis+sentinel://" in misconfiguration(link_to(sentinel.url))
        link = link_to(f"redis+sentinel://{sentinel.address}/typo")
        assert "no service 'typo'" in misconfiguration(link)


def test_tls_is_verified_and_carries_large_values(link_to, tls):
    with RedisServer(tls=tls) as server:
        link, value = link_to(server.url), b"x" * 8_000_000
        subscription = subscribe(link)
        replies = send(link, ("ECHO", value), ("PUBLISH", "news", value[:50_000]))
        assert replies == [value, 1]
        assert subscription.receive() == value[:50_000]

        url, mine = f"rediss://{server.address}", {"ssl_certfile": str(tls.client_cert)}
        assert "certificate verify failed" in misconfiguration(link_to(url, **mine))
        renamed = link_to(server.url.replace("127.0.0.1", "localhost"))
        assert "mismatch" in misconfiguration(renamed)
        assert "TLS file" in misconfiguration(link_to(url, ssl_ca_certs=f"{tls.ca}.absent"))
        assert "certificate" in str(attempt(link_to(url, ssl_ca_certs=str(tls.ca)), PING))
        assert "TLS" in str(attempt(link_to(f"redis://{server.address}"), PING))
        assert attempt(link_to(url, ssl_cert_reqs="none", **mine), PING) == b"PONG"


def test_a_hanging_name_look_up_keeps_to_the_deadline(server, link_to, monkeypatch):
    answer, look_up = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: answer.wait() and look_up(*args))
    link = link_to(server.url)
    try:
        assert type(attempt(link, PING, timeout=SHORT)) is NoReply
        eventually(lambda: "look-up" in str(attempt(link, PING, timeout=SHORT)), 30)
    finally:
        answer.set()
    assert send(link, PING) == [b"PONG"]


def test_at_maxclients_callers_share_the_open_connections(server, link_to, threads):
    link, admin = link_to(server.url), server.client(single_connection_client=True)
    holder = threads.submit(send, link, ("BLPOP", "gate", 0))
    eventually(lambda: blocked(server))
    admin.config_set("maxclients", 2)
    waiter = threads.submit(send, link, PING)
    eventually(lambda: admin.info("stats")["rejected_connections"])
    assert "maxclients" in str(attempt(link_to(server.url), PING))
    admin.lpush("gate", 1)
    assert holder.result()
    assert waiter.result() == [b"PONG"]

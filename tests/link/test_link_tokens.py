"""Expiring tokens. Each is a user of its own here, so that CLIENT LIST shows who has which."""

import pytest
from linking import AMPLE, attempt, blocked, documented_acl, send, subscribe, survey
from redis import credentials
from servers import RedisServer, SentinelGroup
from support import eventually

from tiered._base.budget import Unavailable

WHO = ("ACL", "WHOAMI")


class Tokens(getattr(credentials, "StreamingCredentialProvider", credentials.CredentialProvider)):
    def __init__(self, *servers):
        self.servers, self.asked = servers, 0
        self.issue("first")

    def issue(self, name, rules=("~*", "&*", "+@all")):
        for server in self.servers:
            server.call("ACL", "SETUSER", name, "on", ">token", *rules)
        self.name = name

    def expire(self, name):
        for server in self.servers:
            eventually(lambda server=server: not logged_in(server, name))
            server.call("ACL", "DELUSER", name)

    def get_credentials(self):
        self.asked += 1
        return self.name or {}["failure"], "token"

    def on_next(self, callback):
        raise AssertionError("this would displace the application's own client")

    on_error = on_next

    def is_streaming(self):
        return True


def logged_in(server, user):
    with server.client() as client:
        return sum(each["user"] == user for each in client.client_list())


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("tiered._store.link.server.POLL_SECONDS", 0)
    monkeypatch.setattr("tiered._store.link.subscription.WAKE_SECONDS", 0.01)


@pytest.fixture(params=["resp2", "resp3", "tls", "sentinel", "cluster"])
def deployment(request):
    """The URL, the options, and the servers."""
    if request.param == "sentinel":
        with SentinelGroup() as group:
            yield group.url, {}, [group.primary]
    elif request.param == "cluster":
        cluster = request.getfixturevalue("cluster")
        yield "redis+cluster://" + cluster.servers[0].address, {}, cluster.servers
    else:
        tls = request.getfixturevalue("tls") if request.param == "tls" else None
        with RedisServer(tls=tls) as server:
            yield server.url, {"protocol": 3 if request.param == "resp3" else 2}, [server]


def test_open_connections_and_the_subscription_outlive_their_token(deployment, link_to, threads):
    url, options, servers = deployment
    tokens = Tokens(*servers)
    link = link_to(url, credential_provider=tokens, **options)
    subscription = subscribe(link)
    heard = threads.submit(lambda: list(iter(subscription.receive, b"end")))
    sent = []

    def publish():
        sent.append(b"%d" % len(sent))
        servers[0].call("PUBLISH", "news", sent[-1])

    def renewed(old):
        publish(), survey(link), send(link, WHO), publish()
        return not any(logged_in(server, old) for server in servers)

    for old, new in (("first", "second"), ("second", "third")):
        tokens.issue(new)
        eventually(lambda old=old: renewed(old))
        tokens.expire(old)
        assert send(link, WHO) == [new.encode()]
    servers[0].call("PUBLISH", "news", "end")
    assert heard.result(AMPLE) == sent
    assert link.counters.resent == 0


def test_idle_connections_are_renewed_at_once_and_busy_ones_at_their_next_use(
    server, link_to, threads
):
    tokens = Tokens(server)
    link = link_to(server.url, credential_provider=tokens)
    busy = threads.submit(send, link, ("BLPOP", "gate", 0))
    eventually(lambda: blocked(server))
    send(link, WHO)
    tokens.issue("second")
    survey(link)
    eventually(lambda: logged_in(server, "second"))
    server.call("LPUSH", "gate", 1)
    assert busy.result()
    assert send(link, WHO) == [b"second"]
    eventually(lambda: not logged_in(server, "first"))
    assert link.counters.opened == 2


@pytest.mark.parametrize("name", [None, "early"], ids=["provider fails", "token is refused"])
def test_a_failed_renewal_is_no_outage_and_is_tried_again(server, link_to, threads, name):
    tokens = Tokens(server)
    link = link_to(server.url, credential_provider=tokens, max_connections=1)
    heard = threads.submit(subscribe(link).receive)
    send(link, WHO)
    tokens.name, asked = name, tokens.asked
    eventually(lambda: survey(link) or tokens.asked > asked + 3)
    assert threads.submit(attempt, link, WHO).result() == b"first"
    tokens.issue("early")
    eventually(lambda: survey(link) or not logged_in(server, "first"))
    server.call("PUBLISH", "news", "hello")
    assert heard.result(AMPLE) == b"hello"


@pytest.mark.parametrize("case", [None, "A `credential_provider`"])
def test_a_subscription_that_may_not_unsubscribe_ends(server, link_to, threads, case):
    tokens = Tokens(server)
    tokens.issue("old", documented_acl(case))
    link = link_to(server.url, credential_provider=tokens)
    heard = threads.submit(subscribe(link, b"shop::0").receive)
    tokens.issue("new", documented_acl(case))
    survey(link)
    tokens.expire("old")
    server.call("PUBLISH", "shop::0", "hello")
    if case:
        assert heard.result(AMPLE) == b"hello"
    else:
        assert isinstance(heard.exception(AMPLE), Unavailable)

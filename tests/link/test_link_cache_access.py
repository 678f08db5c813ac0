"""Credentials, ACLs and TLS, as a user of `Cache` meets them."""

import logging
import re
from pathlib import Path

import probe
import pytest
from linking import documented_acl, output_of, start_program, work_through
from servers import RedisServer
from support import eventually

from tiered import Cache, ConfigError
from tiered._store import redis as store
from tiered._tools.operator import browse

SAFE = ["~*", "&*", "+@all", "-@dangerous"]


def as_user(server, rules, database=0):
    server.call("ACL", "SETUSER", "shop", "on", ">hunter2", "resetchannels", *rules)
    return f"redis://shop:hunter2@{server.address}/{database}"


@pytest.mark.parametrize(
    ("rules", "database"),
    [(documented_acl(), 0), (documented_acl("A database"), 5), (SAFE, 0)],
    ids=["least", "database", "not dangerous"],
)
def test_the_documented_acls_are_enough(server, node, rules, database):
    url = as_user(server, rules, database)
    work_through(node(url, prefix="shop"), node(url, prefix="shop"))
    assert server.call("ACL", "LOG") == []


def test_the_documented_acl_lists_just_the_commands_in_use():
    used = {"SUBSCRIBE"}
    for file in Path(store.__file__).parent.rglob("*.lua"):
        used.update(re.findall(r"redis\.p?call\('([A-Z]+)'", file.read_text()))
    for file in [*Path(store.__file__).parent.glob("*.py"), Path(browse.__file__)]:
        used.update(re.findall(r'\(\s*b"([A-Z]+)",', file.read_text()))
    rules = documented_acl("The `tiered` command") + documented_acl("Values of 64 KiB")
    assert {rule[1:].partition("|")[0].upper() for rule in rules if rule[0] == "+"} == used


def test_a_rollback_is_found_without_info(node):
    with RedisServer({"user": f"shop on >hunter2 {' '.join(SAFE)}"}) as server:
        url = as_user(server, SAFE)
        writer = node(url)
        items = writer.namespace("items")
        items.get_or_load(1, lambda key: "old")
        snapshot = server.snapshot()
        assert items.invalidate(1)
        server.restart(snapshot)
        eventually(writer.catch_up)
        assert node(url).namespace("items").get_or_load(1, lambda key: "new") == "new"


def assert_named(cache, caplog, cause):
    assert cache.namespace("items").get_or_load(1, lambda key: "origin") == "origin"
    cache.namespace("items").invalidate(1)
    eventually(lambda: cause in (cache.health().cause or ""))
    eventually(
        lambda: any(r.levelno == logging.ERROR and cause in r.message for r in caplog.records)
    )
    assert "hunter" not in f"{caplog.text} {cache.health()} {cache!r} {cache.settings!r}"


def test_a_wrong_password_is_named_and_can_be_put_right(server, node, caplog):
    cache = node(as_user(server, SAFE).replace("hunter2", "hunter3"), connect=False)
    assert_named(cache, caplog, "WRONGPASS")
    server.call("ACL", "SETUSER", "shop", ">hunter3")
    eventually(lambda: cache.catch_up() and not cache.health().pending)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("-evalsha", "'evalsha'"),
        ("-set", "'set'"),
        ("-subscribe", "'subscribe'"),
        ("-xadd", "denied"),
        ("resetchannels", "channel"),
        ("resetkeys", "key"),
    ],
)
def test_a_denied_command_is_named(server, node, caplog, rule, cause):
    url = as_user(server, [*documented_acl(), rule])
    assert_named(node(url, prefix="shop", connect=False), caplog, cause)


def test_tls(node, caplog, tls):
    with RedisServer(tls=tls, password="hunter2") as server:
        work_through(node(server.url), node(server.url))
        assert_named(node(server.url.partition("?")[0], connect=False), caplog, "verify failed")


def test_databases_share_nothing(server, node):
    zero, one = (node(f"redis://{server.address}/{db}") for db in (0, 1))
    zero.namespace("items").set(1, "zero")
    one.namespace("items").set(1, "one")
    assert zero.catch_up()
    found = zero.namespace("items").lookup(1, lambda key: "lost")
    assert (found.value, found.source) == ("zero", "local")


def test_a_bad_url_is_refused_without_its_password():
    with pytest.raises(ConfigError, match="%2F") as caught:
        Cache("redis://:hunter2/x@localhost")
    assert "hunter2" not in str(caught.value)


def test_a_program_that_never_closes_its_cache_ends_quietly(server):
    source = """
        import asyncio, tiered
        items = tiered.Cache(sys.argv[1], redis_timeout=10).namespace("items")
        for key in range(3):
            asyncio.run(items.aset(key, key))
        print(items.get(2))
    """
    assert output_of(start_program(source, server.url)) == "2"


def test_the_last_delivery_connects_where_no_thread_can_start(server, node):
    """Python 3.12 refuses new threads in exit handlers."""
    items = node(server.url).namespace("items")
    items.set(1, "old")
    source = f"""
        sys.path.append({str(Path(probe.__file__).parent)!r})
        import probe, threading, tiered
        tiered.Cache.held = cache = tiered.Cache(sys.argv[1], redis_timeout=10)
        probe.owe_without_connecting(cache, "items", "1")
        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        threading.Thread.start = refuse
    """
    assert output_of(start_program(source, server.url)) == ""
    eventually(lambda: items.get(1) is None)

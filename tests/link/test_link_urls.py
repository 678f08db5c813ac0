import socket
import threading
import traceback

import pytest
from redis.credentials import UsernamePasswordCredentialProvider

from tiered._base.errors import ConfigError
from tiered._store.link.connect import connect
from tiered._store.link.deployment import parse


@pytest.mark.parametrize(
    ("url", "addresses", "expected"),
    [
        ("redis://", [("localhost", 6379)], {"db": 0, "ssl": False, "protocol": 2}),
        (" REDIS://Cache:7000/3/\r\n", [("cache", 7000)], {"db": 3}),
        ("Valkeys://h/3", [("h", 6379)], {"db": 3, "ssl": True}),
        ("valkey+sentinel://a/main", [("a", 26379)], {"ssl": False}),
        ("tcp://10.0.0.7:6380", [("10.0.0.7", 6380)], {"db": 0}),
        ("redis://:pw@h:tcp://10.0.0.7:6380/2", [("h", 6380)], {"db": 2, "password": "pw"}),
        ("redis://[::1]:7000?db=2&protocol=3", [("::1", 7000)], {"db": 2, "protocol": 3}),
        ("redis://app:p%2Fw@h", [("h", 6379)], {"username": "app", "password": "p/w"}),
        ("redis://:p@ss,w:rd@h", [("h", 6379)], {"password": "p@ss,w:rd"}),
        ("redis://h?password=a@b", [("h", 6379)], {"password": "a@b"}),
        ("redis://h?ssl=true", [("h", 6379)], {"ssl": True}),
        ("rediss://h?ssl_cert_reqs=CERT_NONE", [("h", 6379)], {"ssl_cert_reqs": "none"}),
        ("unix://:pw@/run/a@b.sock?db=1", [("/run/a@b.sock", 0)], {"db": 1, "password": "pw"}),
        ("redis+sentinel://a,b:1/main/4", [("a", 26379), ("b", 1)], {"db": 4}),
        ("redis+sentinel://a,,b, /main", [("a", 26379), ("b", 26379)], {}),
        ("redis+cluster://a:1,?require_full_coverage=false", [("a", 1)], {}),
        ("rediss+sentinel://a/main", [("a", 26379)], {"ssl": True}),
        ("rediss+cluster://[::1]:1, [::2]/0", [("::1", 1), ("::2", 6379)], {"ssl": True}),
    ],
)
def test_urls(url, addresses, expected):
    target = parse(url, {})
    assert target.addresses == addresses
    assert expected.items() <= target.options.items()


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        (":hunter2@h:6379", {}, "must start with"),
        ("http://:hunter2@h", {}, "unknown scheme"),
        ("redis://:hunter2@h:port", {}, "host:port"),
        ("redis://:hunter2@h:70000", {}, "host:port"),
        ("redis://:hunter2@::1", {}, "IPv6"),
        ("redis://:hunter2@a..b", {}, "host:port"),
        ("redis://:hunter2/x@h", {}, "%2F"),
        ("redis://:12/hunter2@h", {}, "%2F"),
        ("redis://:12#hunter2@h", {}, "%23"),
        ("redis://:12?hunter2=x@h", {}, "%3F"),
        ("redis://:hunter2@h/zero", {}, "database"),
        ("redis://h?db=hunter2", {}, "wrong kind"),
        ("redis://h?pasword=hunter2", {}, "did you mean 'password'"),
        ("redis://:hunter2@a,b", {}, "several servers"),
        ("redis://:hunter2@h", {"password": "hunter22"}, "password is given twice"),
        ("rediss://h", {"ssl": False}, "ssl is given twice"),
        ("redis://h", {"ssl_ca_certs": "ca.pem"}, "needs TLS"),
        ("rediss://h", {"ssl_cert_reqs": "yes"}, "required, optional or none"),
        ("redis://h", {"max_connections": 0}, "1 or more"),
        ("redis://h", {"protocol": 4}, "2 or 3"),
        ("redis://h", {"password": ["hunter2"]}, "must be text"),
        ("redis://h", {"credential_provider": "hunter2"}, "get_credentials"),
        (
            "redis://:hunter2@h",
            {"credential_provider": UsernamePasswordCredentialProvider()},
            "not both",
        ),
        ("redis://h", {"sentinel_password": "hunter2"}, "needs a redis\\+sentinel"),
        ("unix://redis.sock", {}, "unix:///path"),
        ("redis+sentinel://:hunter2@h", {}, "name the service"),
        ("redis+sentinel://h/main", {"sentinel_kwargs": {"pass": "hunter2"}}, "unknown option"),
        ("redis+cluster://:hunter2@h/1", {}, "only database 0"),
    ],
)
def test_a_mistake_is_named_and_the_password_is_not(url, options, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        connect(url, options)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_sentinels_get_the_tls_settings_but_not_the_servers_password():
    target = parse("rediss+sentinel://app:secret@h/main/3?ssl_ca_certs=ca", {})
    options = target.for_sentinels().options
    assert (options["ssl_ca_certs"], options["db"]) == ("ca", 0)
    assert not options.keys() & {"username", "password"}
    assert "secret" not in repr(target)


def test_none_means_not_given_for_the_sentinels_too():
    options = {"password": None, "sentinel_kwargs": {"password": None, "ssl": None}}
    found = parse("rediss+sentinel://h/main", options).for_sentinels().options
    assert found["ssl"] is True
    assert "password" not in found


def test_force_master_ip_replaces_the_announced_host():
    target = parse("redis+sentinel://h/main", {"force_master_ip": "127.0.0.1"})
    assert target.remap("primary", 7000) == ("127.0.0.1", 7000)


@pytest.mark.parametrize("url", ["rediss://h", "redis+sentinel://h/main", "redis+cluster://h"])
def test_making_a_link_does_no_io(url, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    monkeypatch.delattr(socket, "getaddrinfo")
    monkeypatch.delattr(threading, "Thread")
    link = connect(url, {})
    link.close()
    assert link.counters.opened == 0

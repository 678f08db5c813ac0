"""Settings as people write them for each framework."""

import os
import subprocess
import sys

import flask
import flask_caching
import pytest
from django.core.exceptions import ImproperlyConfigured
from dogpile.cache import make_region
from redis.connection import SSLConnection

import tiered
from tiered._rig import RedisServer
from tiered._store.link.deployment import parse
from tiered.contrib.django import CacheBackend

HOST = "redis://h"


@pytest.fixture
def node_of(django_settings):
    """Does no I/O."""

    def node_of(kind, given):
        if kind == "django":
            return CacheBackend(given.pop("LOCATION", HOST), {"OPTIONS": given}).tiered
        if kind == "dogpile":
            return make_region().configure("tiered", arguments=given).backend.tiered
        app, config = flask.Flask(__name__), {"CACHE_TYPE": "tiered.contrib.flask.CacheBackend"}
        cache = flask_caching.Cache(app, config=config | given)
        return app.extensions["cache"][cache].tiered

    return node_of


DJANGO_REDIS = {
    "CLIENT_CLASS": "django_redis.client.DefaultClient",
    "SERIALIZER": "django_redis.serializers.json.JSONSerializer",
    "CONNECTION_POOL_CLASS": "redis.BlockingConnectionPool",
    "CONNECTION_POOL_KWARGS": {"max_connections": 50, "retry_on_timeout": True},
    "PASSWORD": "pw",
    "SOCKET_CONNECT_TIMEOUT": 5,
    "IGNORE_EXCEPTIONS": True,
    "PICKLE_VERSION": -1,
}
SENTINELS = [("a", 1), ("::1", 2)]


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("django", DJANGO_REDIS, {"password": "pw", "max_connections": 50}),
        ("django", {"PASSWORD": 1234, "DB": 3}, {"password": "1234", "db": 3}),
        ("django", {"LOCATION": "redis://:pw@h/1", "PASSWORD": None}, {"password": "pw", "db": 1}),
        ("django", {"REDIS_CLIENT_KWARGS": {"connection_class": SSLConnection}}, {"ssl": True}),
        (
            "django",
            {"LOCATION": "redis://:pw@main/2?is_master=1", "SENTINELS": SENTINELS},
            {"addresses": SENTINELS, "service": "main", "db": 2, "password": "pw"},
        ),
        ("flask", {"CACHE_REDIS_URL": HOST, "CACHE_REDIS_DB": "3"}, {"db": 3}),
        ("flask", {"CACHE_REDIS_URL": HOST, "CACHE_REDIS_PASSWORD": "pw"}, {"password": "pw"}),
        (
            "flask",
            {"CACHE_REDIS_URL": "redis://h:1/2", "CACHE_REDIS_HOST": "H", "CACHE_REDIS_DB": "0"}
            | {"CACHE_REDIS_PORT": 6379},
            {"addresses": [("h", 1)], "db": 2},
        ),
        (
            "flask",
            {"CACHE_REDIS_HOST": "h", "CACHE_REDIS_PORT": "tcp://10.0.0.7:1", "CACHE_REDIS_DB": 4},
            {"addresses": [("h", 1)], "db": 4},
        ),
        (
            "flask",
            {"CACHE_REDIS_SENTINELS": SENTINELS, "CACHE_REDIS_SENTINEL_MASTER": "main"}
            | {"CACHE_REDIS_SENTINEL_PASSWORD": "pw", "CACHE_REDIS_DB": 4},
            {"addresses": SENTINELS, "service": "main", "sentinel_password": "pw", "db": 4},
        ),
        ("flask", {"CACHE_REDIS_CLUSTER": "a:1, b:2"}, {"kind": "cluster"}),
        ("dogpile", {"sentinels": SENTINELS, "host": "localhost"}, {"addresses": SENTINELS}),
        ("dogpile", {"url": "redis+sentinel://h/A", "service_name": "A"}, {"service": "A"}),
        ("dogpile", {"host": "[::1]", "service_name": "mymaster"}, {"addresses": [("::1", 6379)]}),
        (
            "dogpile",
            {"host": "h", "port": 1, "secret": 1234, "connection_kwargs": {"password": "pw"}},
            {"addresses": [("h", 1)], "password": "pw"},
        ),
    ],
)
def test_what_selects_data_or_credentials_is_used(node_of, kind, given, expected):
    settings = node_of(kind, dict(given)).settings
    target = parse(settings.url, settings.redis)
    found = vars(target) | target.options
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("django", {"LOCAL_SISE": 5}, r"OPTIONS\['LOCAL_SISE'\] .* Did you mean 'local_size'"),
        ("django", {"LOCAL_TTL": "soon"}, r"OPTIONS\['LOCAL_TTL'\]: .* must be a duration"),
        ("django", {"SOCKET_TIMEOUT": "soon"}, r"OPTIONS\['SOCKET_TIMEOUT'\]"),
        ("django", {"SERIALIZER": "shop.Encrypted"}, r"OPTIONS\['SERIALIZER'\] names a class"),
        ("django", {"CLIENT_CLASS": "shop.TenantClient"}, r"'CLIENT_CLASS'\] names a class"),
        ("django", {"pool_class": RedisServer}, r"'pool_class'\] names a class"),
        ("django", {"IGNORE_EXCEPTIONS": "maybe"}, r"OPTIONS\['IGNORE_EXCEPTIONS'\] must be true"),
        ("django", {"LOCATION": "h:6379"}, "LOCATION: url must start with"),
        ("django", {"LOCATION": ""}, "LOCATION: url is empty"),
        ("django", {"LOCATION": "redis://:hunter2@h", "PASSWORD": "hunter3"}, "PASSWORD.* twice"),
        ("django", {"PASSWORD": "hunter2", "password": "hunter3"}, "'PASSWORD'.* and .* differ"),
        (
            "django",
            {"CONNECTION_POOL_KWARGS": {"max_connections": 0}},
            r"OPTIONS\['CONNECTION_POOL_KWARGS'\]\['max_connections'\]",
        ),
        ("flask", {}, "CACHE_REDIS_URL: url is empty"),
        ("flask", {"CACHE_REDIS_URL": HOST + "/1", "CACHE_REDIS_DB": 2}, "CACHE_REDIS_DB: .*twice"),
        ("flask", {"CACHE_REDIS_URL": HOST, "CACHE_REDIS_HOST": "b"}, "URL and CACHE_REDIS_HOST"),
        ("flask", {"CACHE_REDIS_CLUSTER": "a:1", "CACHE_REDIS_HOST": "b"}, "HOST and .*CLUSTER"),
        ("dogpile", {"sentinels": SENTINELS, "host": "b"}, "'sentinels'.* and .*'host'"),
        ("dogpile", {"sentinels": SENTINELS, "cluster": "b:1"}, "'sentinels'.* and .*'cluster'"),
        ("dogpile", {"url": "redis+sentinel://h/a", "service_name": "b"}, "'url'.*'service_name'"),
        ("flask", {"CACHE_REDIS_HOST": "h", "CACHE_REDIS_PORT": "many"}, "CACHE_REDIS_PORT"),
        ("flask", {"CACHE_REDIS_HOST": "redis://:hunter2@h"}, "CACHE_REDIS_HOST: .* not a URL"),
        ("flask", {"CACHE_REDIS_HOST": object()}, "CACHE_REDIS_HOST: .* or a client"),
        ("dogpile", {"url": HOST, "connection_kwargs": {"pasword": "hunter2"}}, "'pasword'"),
        ("dogpile", {"url": HOST, "connection_pool": object()}, "connection_pool"),
    ],
)
def test_a_mistake_is_named_as_it_was_written(node_of, kind, given, message):
    with pytest.raises((tiered.ConfigError, ImproperlyConfigured), match=message) as raised:
        node_of(kind, dict(given))
    assert "hunter" not in str(raised.value)


def test_django_redis_timeout_and_compressor_become_tiereds(node_of):
    given = {"SOCKET_TIMEOUT": 5, "COMPRESSOR": "django_redis.compressors.zlib.ZlibCompressor"}
    node = node_of("django", dict(given))
    assert (node.settings.redis_timeout, node.namespace("django").settings.compress) == (5, True)
    assert node_of("django", given | {"REDIS_TIMEOUT": "1s"}).settings.redis_timeout == 1


def test_two_flask_applications_in_two_databases_do_not_meet(node_of):
    with RedisServer() as server:
        config = {"CACHE_REDIS_URL": f"redis://{server.address}", "CACHE_REDIS_DB": 3}
        with node_of("flask", config) as node:
            node.namespace("n").set("k", 1)
        assert list(server.info("INFO", "keyspace")) == ["db3"]


def test_a_wrong_block_fails_the_check_without_the_app(tmp_path):
    block = {"BACKEND": "tiered.contrib.django.CacheBackend", "LOCATION": HOST}
    caches = {"default": block, "pages": block | {"OPTIONS": {"PASWORD": "hunter2"}}}
    (tmp_path / "wrong.py").write_text(f"SECRET_KEY = 'k'\nCACHES = {caches}")
    command = [sys.executable, "-m", "django", "check", "--settings=wrong", "--pythonpath=."]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ)
    assert run.returncode == 1
    assert "CACHES['pages']: OPTIONS['PASWORD'] is not an option" in run.stderr

import dataclasses
import enum
import functools
import json
import subprocess
import sys
from datetime import timedelta

import pytest

from tiered._base.errors import ConfigError
from tiered._config.settings import (
    Bloom,
    CacheSettings,
    NamespaceSettings,
    describe,
)
from tiered._config.sources import Config


def from_code(url, settings):
    return Config({"url": url, **settings})


def namespace(**settings):
    return from_code("memory://", {}).namespace("products", settings)


def all_ids():
    return range(10)


async def later(value):
    return 1


class KeyedCodec:
    def __init__(self, secret):
        self.secret = secret

    def __repr__(self):
        return f"KeyedCodec({self.secret})"

    def encode(self, value):
        return json.dumps(value).encode()

    def decode(self, data):
        return json.loads(data)


def test_equal_settings_are_equal_however_they_are_written():
    one = namespace(
        ttl="5m",
        tiers="Local",
        local_bytes="1 KiB",
        jitter="25%",
        codec="JSON",
        load_rate="20/s",
        stale_on=[OSError, KeyError, OSError],
        bloom=Bloom(all_ids, 1e3, rebuild_every="60 min"),
    )
    other = namespace(
        ttl=timedelta(seconds=300),
        tiers="local",
        local_bytes=1024,
        jitter=0.25,
        codec="json",
        load_rate=20,
        stale_on=(KeyError, OSError),
        bloom=Bloom(keys=all_ids, capacity=1000),
    )
    assert one == other == dataclasses.replace(one)
    assert one != dataclasses.replace(one, ttl=301)
    assert namespace() == namespace(ttl=300) == NamespaceSettings()
    assert namespace(stale_on=OSError).stale_on == (OSError,)


@pytest.mark.parametrize(
    ("names", "value"),
    [
        ("absent_ttl stale_ttl jitter outage_refresh_rate queue_timeout", 0),
        ("ttl stale_ttl local_ttl outage_max_loads max_loads load_rate bloom codec type", None),
    ],
)
def test_zero_and_none_are_kept_where_they_mean_something(names, value):
    for name in names.split():
        assert getattr(namespace(**{name: value}), name) == value


def test_absent_ttl_is_never_longer_than_ttl():
    assert namespace(ttl=2).absent_ttl == NamespaceSettings(ttl=2).absent_ttl == 2
    assert namespace(ttl=None).absent_ttl == 30


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ttl": 0}, "never expires"),
        ({"ttl": -1}, "not negative"),
        ({"ttl": True}, "not True"),
        ({"ttl": float("inf")}, "write None"),
        ({"ttl": "Never"}, "write None"),
        ({"ttl": later}, "not an async one"),
        ({"ttl": lambda key, value: 1}, "function of (value), not of (key, value)"),
        ({"tiers": "locale"}, "did you mean 'local'"),
        ({"rebuild": True}, "'wait' or 'background'"),
        ({"jitter": 10}, "10%"),
        ({"refresh_ahead": 0}, "above 0"),
        ({"local_size": 0}, "1 or more"),
        ({"max_loads": True}, "not True"),
        ({"load_rate": 0}, "above 0"),
        ({"load_rate": "5/min"}, "a second"),
        ({"local_ttl": 0}, "above zero"),
        ({"tags": ["products"]}, "function of (key, value)"),
        ({"fallback": 0}, "function of (key)"),
        ({"stale_on": KeyboardInterrupt}, "subclasses of Exception"),
        ({"stale_on": [OSError()]}, "subclasses of Exception"),
        ({"type": "Product"}, "a class"),
        ({"codec": "pickle"}, "SignedPickle"),
        ({"codec": json}, "encode and decode"),
        ({"codec": KeyedCodec}, "KeyedCodec(...)"),
        ({"bloom": True}, "tiered.Bloom"),
        ({"refresh_ahead": 0.8, "ttl": None}, "ttl is None"),
        ({"rebuild": "background", "stale_ttl": 0}, "stale_ttl is 0"),
        ({"stale_on": OSError, "stale_ttl": 0}, "stale_ttl is 0"),
    ],
)
def test_a_senseless_setting_is_refused(settings, cause):
    name = next(iter(settings))
    with pytest.raises(ConfigError, match=f"^namespace 'products': {name} ") as caught:
        namespace(**settings)
    assert cause in str(caught.value)
    with pytest.raises(ConfigError, match=f"^{name} "):
        NamespaceSettings(**settings)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("tll", "did you mean 'ttl'"),
        ("TTL", "did you mean 'ttl'"),
        ("stale_tll", "did you mean 'stale_ttl'"),
        ("maxsize", "local_size"),
        ("zzz", "the choices are enabled, tiers, ttl"),
        ("prefix", "give it in Cache"),
    ],
)
def test_an_unknown_namespace_setting_gets_a_hint(name, hint):
    with pytest.raises(ConfigError, match=f"{name} is .*{hint}"):
        namespace(**{name: 1})


@pytest.mark.parametrize(
    ("url", "settings", "cause"),
    [
        (None, {}, "url is empty"),
        (" ", {}, "url is empty"),
        (b"redis://", {}, "must be text"),
        ("localhost:6379", {}, "must start with"),
        ("reddis://host", {}, "did you mean 'redis://'"),
        ("http://host", {}, "the choices are"),
        ("memory://", {"ttl": 5}, "give it in cache.namespace(...)"),
        ("memory://", {"password": "x"}, "`redis` setting"),
        ("memory://", {"redis_timout": 1}, "did you mean 'redis_timeout'"),
        ("memory://", {"redis_timeout": 0}, "above zero"),
        ("memory://", {"coherence_window": None}, "a duration"),
        ("memory://", {"redis": "redis://host"}, "a table"),
        ("memory://", {"on_event": later}, "not an async one"),
        *[("memory://", {"prefix": bad}, "prefix") for bad in ["", "a b", "{a}", "a*", "a\n", 7]],
    ],
)
def test_a_senseless_cache_setting_is_refused(url, settings, cause):
    with pytest.raises(ConfigError) as caught:
        _ = from_code(url, settings).cache
    assert cause in str(caught.value)


def test_cache_settings_are_normalised():
    given = {"prefix": "shop:eu", "recovery": 0, "redis_timeout": "300 ms", "enabled": "false"}
    assert from_code(" REDISS://Host\n", given).cache == CacheSettings(
        "rediss://Host", prefix="shop:eu", recovery=0.0, redis_timeout=0.3, enabled=False
    )


def test_namespace_names():
    config = from_code("memory://", {})
    for name in ["a:b {c}*", "商品", "x" * 200, enum.StrEnum("Name", "products").products]:
        assert config.namespace(name, {}) == NamespaceSettings()
    for name in ["", "x" * 201, "a\n", "\ud800", 7, None]:
        with pytest.raises(ConfigError, match="a namespace's name must be printable text"):
            config.namespace(name, {})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((range(3), 10), "keys must be a function"),
        ((lambda db: [], 10), "keys must be a function"),
        ((all_ids, 0), "capacity"),
        ((all_ids, True), "capacity"),
        ((all_ids, 10**11), "capacity"),
        ((all_ids, 10**10), "16 GiB"),
        ((all_ids, 10, 1), "error_rate"),
        ((all_ids, 10, 0.01, 0), "rebuild_every"),
    ],
)
def test_a_senseless_bloom_is_refused(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        Bloom(*arguments)


def test_settings_cannot_change():
    options = {"max_connections": 5}
    cache = CacheSettings("memory://", redis=options)
    options.clear()
    assert cache.redis == {"max_connections": 5}
    for settings, name in [(cache, "url"), (namespace(), "ttl"), (Bloom(all_ids, 1), "capacity")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(settings, name, 1)


def test_no_repr_holds_a_secret():
    options = {"password": "hunter2", "ssl_password": 31337, "sentinel_kwargs": {"a": "hunter2"}}
    config = from_code("redis://app:hunter2@host", {"redis": options, "secret": "hunter2"})
    guarded = namespace(
        codec=KeyedCodec("hunter2"), fallback=functools.partial(lambda a, key: a, "hunter2")
    )
    shown = repr([config.cache, config.explain_cache(), vars(config), guarded, describe(guarded)])
    assert "redis://app:***@host" in shown
    assert "hunter2" not in shown
    assert "31337" not in shown
    assert config.cache.redis == options


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("hunter2", {}),
        ("app:hunter2@host", {}),
        ("http://app:hunter2@host", {}),
        (b"redis://:hunter2@host", {}),
        ("memory://", {"redis": "password=hunter2"}),
        ("memory://", {"password": "hunter2"}),
        ("memory://", {"secret": ["hunter2", ""]}),
        ("memory://", {"redis_timeout": "redis://:hunter2@host"}),
        ("memory://", {"redis_timeout": {"password": "hunter2"}}),
    ],
)
def test_no_error_holds_a_secret(url, settings):
    with pytest.raises(ConfigError) as caught:
        _ = from_code(url, settings).cache
    assert "hunter2" not in str(caught.value)


DESCRIBED = """
import json, typing
from tiered._config.settings import *
class Row: pass
print(json.dumps(describe(NamespaceSettings(
    ttl=lambda value: 1,
    stale_on={OSError, KeyError, json.JSONDecodeError},
    type=typing.Annotated[list[Row] | None, object()],
    bloom=Bloom({}.keys, 5),
))))
"""


def test_a_description_holds_nothing_of_its_process():
    described = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBED]))
    assert described == describe(NamespaceSettings()) | {
        "ttl": "__main__:<lambda>",
        "stale_on": ["KeyError", "OSError", "json.decoder:JSONDecodeError"],
        "type": "typing:Annotated[None | list[__main__:Row], object]",
        "bloom": {"keys": "dict.keys", "capacity": 5, "error_rate": 0.001, "rebuild_every": 3600},
    }

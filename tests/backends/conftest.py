"""Each framework's backend behind the same few calls. Each call of `backend` makes another node."""

import itertools
import tomllib
import uuid
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import flask
import flask_caching
import probe
import pytest
from dogpile.cache import make_region, register_backend
from dogpile.cache.api import NO_VALUE
from support import eventually

from tiered.contrib.django import CacheBackend

# As an installation does, which this checkout may not have had since the entry point was added.
_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
register_backend("tiered", *_PROJECT["entry-points"]["dogpile.cache"]["tiered"].split(":"))

ALIKE = ("get", "set", "add", "delete", "clear", "set_many")


def set_up_django(monkeypatch, secrets=("secret",)):
    """Django's settings are for the whole process, so its requests are in `test_django_site`."""
    settings = SimpleNamespace(
        SECRET_KEY=secrets[0],
        SECRET_KEY_FALLBACKS=secrets[1:],
        CACHES={},
        SESSION_ENGINE="django.contrib.sessions.backends.cache",
    )
    for module in "_backend", "_redis_calls":
        monkeypatch.setattr(f"tiered.contrib.django.{module}.settings", settings)
    return settings


@pytest.fixture
def django_settings(monkeypatch):
    return set_up_django(monkeypatch)


def django_backend(url, options, secrets, monkeypatch, ttl=300, key_prefix=""):
    set_up_django(monkeypatch, secrets)
    cache = CacheBackend(url, {"OPTIONS": options, "TIMEOUT": ttl, "KEY_PREFIX": key_prefix})
    return SimpleNamespace(
        native=cache,
        node=cache.tiered,
        request=cache.tiered.consistent,
        session="django.contrib.sessions.cacheabc",
        **{name: getattr(cache, name) for name in (*ALIKE, "incr", "get_many", "delete_many")},
    )


def flask_backend(url, options, secrets, monkeypatch, ttl=300, key_prefix="flask_cache_"):
    app = flask.Flask(__name__)
    config = {
        "CACHE_TYPE": "tiered.contrib.flask.CacheBackend",
        "CACHE_REDIS_URL": url,
        "CACHE_OPTIONS": options,
        "CACHE_DEFAULT_TIMEOUT": ttl or 0,
        "CACHE_KEY_PREFIX": key_prefix,
    }
    cache = flask_caching.Cache(app, config=config)
    app.config.update(SECRET_KEY=secrets[0], SECRET_KEY_FALLBACKS=secrets[1:])
    with app.app_context():
        backend = cache.cache

    @contextmanager
    def request():
        with app.test_request_context():
            app.full_dispatch_request()
            yield

    return SimpleNamespace(
        native=cache,
        app=app,
        node=backend.tiered,
        request=request,
        session="session:abc",
        **{name: getattr(backend, name) for name in ALIKE},
        incr=backend.inc,
        get_many=lambda keys: {k: v for k, v in backend.get_dict(*keys).items() if v is not None},
        delete_many=lambda keys: backend.delete_many(*keys),
    )


def dogpile_backend(url, options, secrets, monkeypatch, ttl=300):
    arguments = {"url": url, "secret": secrets, "redis_expiration_time": ttl, **options}
    region = make_region().configure("tiered", arguments=arguments)

    def get_many(keys):
        found = zip(keys, region.get_multi(keys), strict=True)
        return {key: value for key, value in found if value is not NO_VALUE}

    return SimpleNamespace(
        native=region,
        node=region.backend.tiered,
        request=region.backend.tiered.consistent,
        get=lambda key: None if (value := region.get(key)) is NO_VALUE else value,
        set=region.set,
        delete=region.delete,
        get_many=get_many,
        set_many=region.set_multi,
        delete_many=region.delete_multi,
    )


KINDS = {"django": django_backend, "flask": flask_backend, "dogpile": dogpile_backend}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def backend(kind, lasting_server, monkeypatch):
    prefix, names, made = uuid.uuid4().hex, itertools.count(), []

    def backend(url=lasting_server.url, secrets=("secret",), options=(), **more):
        own = {"prefix": prefix, "node_name": f"node{next(names)}", "redis_timeout": 5}
        made.append(KINDS[kind](url, own | dict(options), list(secrets), monkeypatch, **more))
        node = made[-1].node
        eventually(lambda: node.catch_up() and probe.is_subscribed(node))
        return made[-1]

    yield backend
    for each in made:
        each.node.close()

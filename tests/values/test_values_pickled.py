"""What the exact format cannot hold is pickled: in the node, and in Redis when it is signed."""

import dataclasses
import io
import pickle
import socket
import sys
import threading
import types
import uuid
from decimal import Decimal

import flask
import httpx
import polars
import pydantic
import pytest
from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.testclient import TestClient
from google.protobuf.struct_pb2 import Struct
from value_samples import Line, Order, Route, coder_for

from tiered import Cache, EncodeError, register_type
from tiered._values import registry
from tiered._values.coder import Unreadable
from tiered.contrib import dogpile

UNPICKLED = []


@pytest.fixture
def things(lasting_server, node):
    """`things(secret)` opens one namespace on another node."""
    patient = {"prefix": uuid.uuid4().hex, "redis_timeout": 10, "coherence_window": 30}

    def things(secret=None, **settings):
        cache = node(lasting_server.url, secret=secret, **patient)
        return cache.namespace("things", **settings)

    def stored():
        with lasting_server.client(decode_responses=False) as client:
            return client.get(f"{patient['prefix']}:things:1")

    things.stored = stored
    return things


def source(namespace, value=None):
    return namespace.lookup(1, lambda key: Route([1]) if value is None else value).source


def test_with_no_secret_it_stays_in_the_node_and_one_line_says_so(things, caplog):
    here = things()
    assert [source(here), source(here)] == ["origin", "local"]
    here.get_or_load(2, lambda key: {"order": Order(id=1)})
    assert things.stored() is None
    assert (here.stats().not_stored, here.stats().uncacheable) == ({}, 0)
    [line] = caplog.messages
    assert "'things'" in line and "Cache(secret=...)" in line and "Route" in line


def test_its_load_ends_the_older_value_in_redis(things):
    old, new = (things(rebuild="background", version=version) for version in (1, 2))
    assert [source(old, "plain"), source(new)] == ["origin", "origin"]
    assert things.stored() is None


def test_with_no_local_tier_and_no_secret_it_is_refused(things):
    with pytest.raises(EncodeError, match=r"Cache\(secret=\.\.\.\)"):
        things(tiers="redis").set(1, Route([]))


def test_the_first_secret_signs_and_all_verify(things):
    assert source(things("old")) == "origin"
    assert source(things(["new", "old\n"])) == source(things(b"old")) == "redis"
    assert things("new").get(1) is things().get(1) is None
    things(["new", "old"]).set(1, Route([2]))
    assert (things("new").get(1).stops, things("old").get(1)) == ([2], None)


def test_a_backends_node_takes_its_secret(lasting_server, node):
    prefix = uuid.uuid4().hex
    settings = {"url": lasting_server.url, "prefix": prefix, "redis_timeout": 10, "secret": "key"}
    with dogpile.CacheBackend(settings).tiered as own:
        assert source(own.namespace("things")) == "origin"
    assert source(node(settings.pop("url"), **settings).namespace("things")) == "redis"


class Tripwire:
    def __reduce__(self):
        return trip, ()


def trip():
    UNPICKLED.append(1)
    return Tripwire()


def test_nothing_is_unpickled_before_the_signature_is_checked():
    signed = coder_for(secrets=(b"secret",))
    payload = signed.pack(Tripwire())[0]
    head, body = payload[: payload[1]], payload[payload[1] + 32 :]
    UNPICKLED.clear()
    for coder, planted in [
        (coder_for(), payload),
        (coder_for(secrets=(b"another",)), payload),
        (signed, head + bytes(32) + body),
        (signed, head + body),
        (signed, head + pickle.dumps(Tripwire())),
    ]:
        with pytest.raises(Unreadable):
            coder.unpack(planted)
    assert not UNPICKLED
    assert type(signed.unpack(payload)[0]) is Tripwire


@pytest.fixture
def release(monkeypatch):
    """Makes the module `baskets` anew, from this source."""

    def load(text):
        monkeypatch.setitem(sys.modules, "baskets", module := types.ModuleType("baskets"))
        exec(text, vars(module))
        return module

    return load


BASKET = "class Basket:\n def __init__(self):\n  self.items = []\n"
MODEL = "import dataclasses\n@dataclasses.dataclass\nclass Basket:\n items: int = 0\n"


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        (BASKET, BASKET + "  assert self\n def total(self): ...", "redis"),
        (BASKET, "", "origin"),
        (BASKET, BASKET + "  self.coupon = None", "origin"),
        (BASKET, BASKET + " def __setstate__(self, state): raise KeyError", "origin"),
        (MODEL, MODEL, "redis"),
        (MODEL, MODEL + " coupon: str = ''", "origin"),
    ],
)
def test_after_a_deploy_an_entry_that_does_not_fit_is_a_miss(things, release, old, new, found):
    before = things("secret")
    source(before, release(old).Basket())
    release(new)
    assert source(things("secret"), "rebuilt") == found
    assert type(before.get(1)).__name__ == "Basket"


class Account(pydantic.BaseModel):
    token: pydantic.SecretStr | None = None
    password: str = pydantic.Field("", exclude=True)


@pytest.mark.parametrize("hint", [None, Account])
@pytest.mark.parametrize("account", [Account(token="hunter2"), Account(password="hunter2")])
def test_secrets_and_excluded_fields_stay_in_the_node(things, caplog, hint, account):
    here = things("secret", type=hint)
    for value in account, Route([account]):
        here.invalidate(1)
        assert [source(here, value), source(here, value)] == ["origin", "local"]
        assert things.stored() is None
    assert here.get(1).stops == [account]
    assert "never goes to Redis" in caplog.text and "hunter2" not in caplog.text


@dataclasses.dataclass
class Forgetful:
    items: list

    def __getstate__(self):
        return {"items": []}


class TwoArguments(Exception):
    def __init__(self, code, text):
        super().__init__(text)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"route": Route([threading.Lock()])}, r"value\['route'\] .*Route.* at _thread\.lock"),
        ([lambda: "hunter2"], r"value\[0\] .*<lambda>"),
        ({"missing": object()}, r"value\['missing'\] is of type object"),
        (Route(object()), "is of type object"),
        (Forgetful(["hunter2"]), r"value\.items would come back changed"),
        (TwoArguments(1, "hunter2"), "pickle raised TypeError"),
        (Route(bytes(1 << 20) for _ in "a"), "at generator"),
    ],
    ids=lambda each: "",
)
def test_what_would_not_come_back_the_same_is_refused(value, message):
    with pytest.raises(EncodeError, match=message) as caught:
        coder_for(secrets=(b"secret",)).pack(value)
    assert "hunter2" not in str(caught.value)


def test_an_open_connection_and_a_value_past_the_limits_are_refused():
    coder, chain = coder_for(secrets=(b"secret",)), None
    for _ in range(100_000):
        chain = Route(chain)
    with socket.socket() as connection:
        for value, message in [
            (Route(connection), "at socket.socket"),
            (Route(bytes(65 << 20)), "64 MiB"),
            (chain, "RecursionError"),
        ]:
            with pytest.raises(EncodeError, match=message):
                coder.pack(value)


@pytest.mark.parametrize("children", [1, 2000])
def test_a_cycle_comes_back_whole(things, children):
    parent = {}
    parent["children"] = [Line("a", [], parent) for _ in range(children)]
    source(things("secret", type=Line), parent)
    back = things("secret", type=Line).get(1)
    assert back["children"][-1].note is back is not parent


class Client:
    def __init__(self, url):
        self.url, self.lock = url, threading.Lock()


def test_a_registered_class_goes_by_its_split_in_a_pickle_too():
    coder = coder_for(secrets=(b"secret",))
    register_type(Client, lambda client: client.url, Client)
    payload = coder.pack(Route([Client("a")]))[0]
    assert coder.unpack(payload)[0].stops[0].url == "a"
    register_type(Client, lambda client: client.url, Client, version=2)
    with pytest.raises(Unreadable):
        coder.unpack(payload)
    register_type(Client, lambda client: client.url)
    assert coder.unpack(coder.pack(Route([Client("a")]))[0])[0].stops == ["a"]


def test_other_libraries_values(things):
    message = Struct()
    message["a"] = 1
    table = polars.DataFrame({"price": [Decimal("1.5")]})
    source(things("secret"), [message, table])
    there = things("secret")
    for _ in range(3):
        back = there.get(1)
        assert back[0] == message and back[1].equals(table)
        back[0]["a"] = 2
        back[1].columns = ["changed"]


def test_an_adapter_that_does_not_fit_its_library_leaves_its_values_to_pickle(monkeypatch, caplog):
    monkeypatch.setitem(registry._ADAPTERS, "of_another_release", ("decimal", "Decimal"))
    registry._found.cache_clear()
    with Cache("memory://unfit", secret="s") as cache:
        routes = cache.namespace("routes", tiers="redis")
        assert routes.set(1, [Route([1]), Decimal(1)]) and routes.get(1)[0].stops == [1]
    assert caplog.text.count("values of decimal will be pickled") == 1


def test_each_caller_reads_a_file_in_memory_from_its_start(things):
    here = things(type=io.BytesIO)
    assert [here.get_or_load(1, lambda key: io.BytesIO(b"a")).read() for _ in "abc"] == [b"a"] * 3
    assert here.stats().loads == 1


@pytest.mark.parametrize(
    ("extra", "calls"), [("", 1), ("cookie", 2), ("task", 2), ("stream", 2), ("given task", 2)]
)
def test_a_route_may_return_a_response(extra, calls):
    app, ran = FastAPI(), []
    with Cache("memory://") as cache, TestClient(app) as client:

        @app.get("/")
        @cache.cached(ignore=["tasks"])
        async def route(tasks: BackgroundTasks) -> JSONResponse:
            ran.append(1)
            response = JSONResponse({"a": 1}, 201, {"x-made": "here"})
            if extra == "cookie":
                response.set_cookie("visit", str(len(ran)))
            elif extra == "task":
                response.background = BackgroundTasks()
            elif extra == "given task":
                tasks.add_task(print)
            elif extra == "stream":
                return StreamingResponse([response.body], 201, {"x-made": "here"})
            return response

        for _ in range(2):
            got = client.get("/")
            assert (got.status_code, got.json(), got.headers["x-made"]) == (201, {"a": 1}, "here")
    assert len(ran) == calls


@pytest.mark.parametrize("settings", [{}, {"shared": False, "copy": False}])
def test_no_frameworks_cookie_is_stored(settings):
    page = flask.Response("text")
    assert coder_for(secrets=(b"secret",), **settings).pack(page)
    page.set_cookie("session", "1")
    values = [page, httpx.Response(200, headers={"Set-Cookie": "a=1"})]
    for value in values + ([] if settings else [(page, 200)]):
        with pytest.raises(EncodeError, match="sets a cookie"):
            coder_for(secrets=(b"secret",), **settings).pack(value)


def test_delete_answers_true_once_for_a_value_that_stays_in_the_node(things):
    here = things()
    assert here.set(1, Route([1]))
    assert [here.delete(1), here.get(1), here.delete(1)] == [True, None, False]
    here.set(1, Route([1]), tags=["routes"])
    here.clear()
    assert not here.delete(1)


def test_a_nodes_calls_all_see_a_value_that_stays_in_it(things):
    here, there = things(), things()
    assert here.set(1, Route([1]), ttl=50) and here.set(2, "shared")
    assert (here.add(1, "other"), round(here.ttl(1)), set(here.keys())) == (False, 50, {"1", "2"})
    assert (here.touch(1, None), here.ttl(1), there.ttl(1), there.keys()) == (True, None, 0, ["2"])
    with pytest.raises(TypeError, match="needs an int"):
        here.incr(1)
    assert here.get(1).stops == [1]
    assert (here.delete_pattern("*"), here.keys(), here.touch(1)) == (2, [], False)


@pytest.mark.parametrize(
    ("url", "headers", "shared"),
    [
        ("http://localhost/?page=2", {"Accept": "text/plain"}, True),
        ("http://localhost/", {"Authorization": "Bearer hunter2"}, False),
        ("http://localhost/", {"X-Api-Key": "hunter2"}, False),
        ("http://localhost/?access_token=hunter2", {}, False),
        ("http://ann:hunter2@localhost/", {}, False),
    ],
)
def test_the_credentials_of_a_client_stay_out_of_redis(things, caplog, url, headers, shared):
    here = things("secret")
    response = httpx.Response(200, text="tea", request=httpx.Request("GET", url, headers=headers))
    assert [source(here, response), source(here), here.get(1).text] == ["origin", "local", "tea"]
    assert (things.stored() is not None) == shared
    assert "hunter2" not in caplog.text

"""The worked example, on two real uvicorn instances."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from support import eventually

from tiered._rig.ports import LOOPBACK, Port
from tiered._rig.sandbox import Sandbox

EXAMPLE = Path(__file__).parents[2] / "docs" / "example"


class Instance:
    def __init__(self, stack, environment):
        port = Port()
        stack.callback(port.release)
        self.process = Sandbox()
        stack.callback(self.process.close)
        where = ["--app-dir", EXAMPLE, "--host", LOOPBACK, "--port", str(port.number)]
        self.process.spawn([sys.executable, "-m", "uvicorn", "shop:app", *where], env=environment)
        url = f"http://{LOOPBACK}:{port.number}"
        self.http = stack.enter_context(httpx.Client(base_url=url, timeout=30, trust_env=False))

    def wait(self):
        eventually(lambda: "Uvicorn running" in self.process.log() or not self.process.pid, 60)
        assert self.process.pid, self.process.log()
        eventually(lambda: self.cache("bloom_ready") and self.cache("state") != "outage", 30)

    def cache(self, name):
        return self.http.get("/cache").json()[name]

    def put(self, tenant, sku, category, cents):
        offer = {"category": category, "cents": cents}
        self.http.put(f"/{tenant}/products/{sku}", json=offer).raise_for_status()

    def cents(self, tenant, sku):
        response = self.http.get(f"/{tenant}/products/{sku}")
        return None if response.status_code == 404 else response.raise_for_status().json()["cents"]

    def skus(self, tenant, category):
        return [each["sku"] for each in self.http.get(f"/{tenant}/categories/{category}").json()]


@pytest.fixture
def instances(server, postgres):
    environment = {
        **os.environ,
        "SHOP_DATABASE": postgres.url(postgres.create_database(), "postgresql+psycopg"),
        "SHOP_REDIS": server.url,
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    subprocess.run([sys.executable, EXAMPLE / "shop.py"], env=environment, check=True)
    with ExitStack() as stack:
        both = [Instance(stack, environment) for _ in range(2)]
        for instance in both:
            instance.wait()
        yield both


def loads_of(instance, read):
    before = instance.cache("loads")
    read()
    return instance.cache("loads") - before


def test_the_shop(instances, server):
    one, two = instances

    # A write through one is read through the other, for its own tenant only.
    assert (two.cents("acme", "kettle"), two.skus("acme", "kitchen")) == (None, [])
    one.put("acme", "kettle", "kitchen", 3000)
    one.put("acme", "teapot", "kitchen", 2000)
    one.put("zenith", "kettle", "kitchen", 99)
    eventually(lambda: two.cents("zenith", "kettle") == 99)
    assert (two.cents("acme", "kettle"), two.cents("zenith", "teapot")) == (3000, None)
    assert two.skus("acme", "kitchen") == ["teapot", "kettle"]
    assert two.skus("acme", "sale") == []
    eventually(lambda: loads_of(two, lambda: two.skus("zenith", "kitchen")) == 0)

    # A move changes the old list and the new one, and no other tenant's.
    one.put("acme", "kettle", "sale", 1500)
    assert one.cents("acme", "kettle") == 1500
    eventually(lambda: two.cents("acme", "kettle") == 1500)
    assert (two.skus("acme", "kitchen"), two.skus("acme", "sale")) == (["teapot"], ["kettle"])
    assert loads_of(two, lambda: two.skus("zenith", "kitchen")) == 0
    one.http.delete("/acme/products/teapot").raise_for_status()
    eventually(lambda: two.cents("acme", "teapot") is None)

    # Products that never existed cost the database nothing.
    eventually(lambda: two.cache("state") != "outage" and two.cache("bloom_ready"))
    before = two.cache("bloom_rejections")
    assert loads_of(two, lambda: [two.cents("acme", f"guess-{n}") for n in range(20)]) == 0
    assert two.cache("bloom_rejections") == before + 20

    # Without Redis, both go on reading and writing.
    saved = server.snapshot()
    server.kill()
    eventually(lambda: one.cache("state") == two.cache("state") == "outage")
    assert two.cents("zenith", "kettle") == 99
    one.put("acme", "kettle", "sale", 1200)
    one.put("acme", "mug", "sale", 500)
    assert (one.cents("acme", "kettle"), one.skus("acme", "sale")) == (1200, ["mug", "kettle"])

    # The writer dies too, and Redis comes back with the old values. The outbox puts that right.
    one.process.stop()
    server.start(saved)
    eventually(lambda: two.cache("state") != "outage", 30)
    eventually(lambda: two.cents("acme", "kettle") == 1200, 30)
    eventually(lambda: (two.cents("acme", "mug"), len(two.skus("acme", "sale"))) == (500, 2), 30)

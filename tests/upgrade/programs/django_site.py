"""A site with an outbox. The evaluator gives it `url` and `database`."""

import random
import time
import uuid
from contextlib import suppress

import django
from django.conf import settings
from django.contrib.sessions.backends.base import CreateError, UpdateError
from django.contrib.sessions.backends.cache import SessionStore
from django.core.management import call_command
from django.db import connection, models
from django.test.utils import isolate_apps

from tiered import Cache
from tiered.contrib.django import Invalidator

if not settings.configured:  # Once a process, which runs this program several times.
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}},
        INSTALLED_APPS=["tiered.contrib.django"],
        SECRET_KEY="the same in both releases",
    )
    django.setup()
connection.settings_dict["NAME"] = globals()["database"]
call_command("migrate", verbosity=0)
with connection.cursor() as cursor:
    cursor.execute("CREATE TABLE IF NOT EXISTS shop_product (id INTEGER PRIMARY KEY)")
    cursor.execute("CREATE TABLE IF NOT EXISTS shop_note (id INTEGER PRIMARY KEY, text TEXT)")

with isolate_apps():

    class Product(models.Model):
        id = models.IntegerField(primary_key=True)

        class Meta:
            app_label = "shop"

    class Note(models.Model):
        id = models.IntegerField(primary_key=True)
        text = models.TextField()

        class Meta:
            app_label = "shop"


cache = Cache(globals()["url"], redis_timeout=10)
invalidator = Invalidator(cache, outbox=True, relay_every="20ms")
invalidator.track(Product, cache.namespace("items"), key="id", tags=lambda id: [("page", id)])
invalidator.track(Product, cache.namespace("lists"))

backend = None
if globals().get("with_backend"):
    from tiered.contrib.django import CacheBackend  # Since 0.2.0.

    # All backends with equal options share a node, so each run names a client of its own.
    options = {"redis_timeout": 10, "client_name": uuid.uuid4().hex}
    backend = CacheBackend(globals()["url"], {"OPTIONS": options})


def insert(id):
    Product.objects.create(id=id)


@cache.namespace("notes").cached
def note(id: int) -> str | None:
    return getattr(Note.objects.filter(id=id).first(), "text", None)


@cache.namespace("texts").cached
def texts() -> list[str]:
    return [each.text for each in Note.objects.order_by("id")]


def write_note(id, text):
    Note(id=id, text=text).save()


class Recorded:
    """The backend, as a session uses it. It notes each call's times, user and answer."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, kind):
        def call(key, *data_and_timeout):
            began, answer = time.monotonic(), getattr(backend, kind)(key, *data_and_timeout)
            user = data_and_timeout[0]["user"] if data_and_timeout else None
            noted = answer["user"] if isinstance(answer, dict) else answer
            if kind == "set" and answer is None:  # 0.2.0 gives no answer.
                noted = True
            self.calls.append((kind, key, began, time.monotonic(), user, noted))
            return answer

        return call


def use_sessions(name, requests):
    """Logs in, reads, saves and logs out at random, and returns the backend's calls.

    It goes on until the other node has made its requests too, so that the two overlap.
    """
    recorded, chance = Recorded(), random.Random(name)
    for number in range(20 * requests):
        if number == requests:
            backend.incr("done")
        if number >= requests and backend.get("done") == 2:
            break
        session = SessionStore(key := chance.choice("ab") * 32)
        session._cache = recorded
        if is_new := not session.get("user"):
            session._session_key = key  # Django would draw a key that nobody else uses.
        with suppress(CreateError, UpdateError):  # The other node came first.
            if is_new or chance.random() < 0.4:
                session["user"] = f"{name} {number}"
                session.save(must_create=is_new)
            elif chance.random() < 0.4:
                session.flush()
    return recorded.calls


def close():
    invalidator.close()
    cache.close()
    if backend:
        backend.tiered.close()
    connection.close()

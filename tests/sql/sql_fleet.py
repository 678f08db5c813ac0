"""Two nodes on one Redis, and a record of what the second one hears."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import probe
from support import eventually

from tiered.contrib._sql.execution import Execution


class Fleet:
    """`here` writes. `there` is another node."""

    def __init__(self, node, url, here_url=None, **settings):
        self.here, self.there = node(here_url or url, **settings), node(url)
        self.products = self.here.namespace("products")
        self.slugs = self.here.namespace("slugs")
        self.remote = self.there.namespace("products")
        self._heard = probe.record_invalidations(self.there)

    def sent(self):
        """What rules and callers invalidated since the last call: `namespace:key`, `tag:name`."""
        eventually(lambda: not self.here.health().pending)
        assert self.there.catch_up()
        heard = {self._heard.pop(0) for _ in range(len(self._heard))}
        return {name for name in heard if not name.startswith("tag:sql:")}

    def stored(self, key):
        """What Redis or the writing node holds, seen from outside any transaction."""
        assert self.there.catch_up()
        return elsewhere(lambda: self.remote.get(key) or self.products.get(key))


def elsewhere(function, *arguments):
    """Run on another thread, with no context variable of this one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.Context().run, function, *arguments).result(30)


def in_background(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def just_before(monkeypatch, start, action):
    """Runs the action after tiered's look-ups for the next statement that starts so."""
    before, waiting = Execution.before, [action]

    def then_act(execution, **options):
        before(execution, **options)
        if waiting and execution.plan.step.text.startswith(start):
            waiting.pop()()

    monkeypatch.setattr(Execution, "before", then_act)


def wait_for_a_lock(postgres):
    with postgres.connect(autocommit=True) as connection:
        query = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        eventually(lambda: connection.execute(query).fetchone()[0])

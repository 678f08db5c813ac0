"""A node's calls on values that only Redis holds: sessions, a lock and a counter."""

import math
import random
import time
from typing import Any

from tiered._tools.drill.fleet.subjects import Subject
from tiered._tools.drill.linearizability import Call, Kind
from tiered._tools.drill.plan import Plan

SESSIONS = [f"session-{number}" for number in range(100)]
LOCK, COUNTER = "lock", "counter"
_LOCK_TTL = 3
_PAUSE, _PAUSE_AFTER_A_FAILURE = 0.03, 0.25


class StoredCalls:
    """One at a time. Every node uses every key, so their calls race."""

    def __init__(self, subject: Subject, plan: Plan, node: int) -> None:
        self.calls: list[Call] = []
        self._subject, self._node = subject, node
        self._own = SESSIONS[node :: plan.nodes]
        self._dice = random.Random(f"stored/{plan.seed}/{node}")
        # The fleet as a whole calls about as often, however large it is.
        self._pause = _PAUSE * max(plan.nodes / 3, 1)

    def log_in(self) -> None:
        for session in self._own:
            self._call("set", session)

    def run(self, until: float) -> None:
        while time.monotonic() < until:
            session = self._dice.choice(SESSIONS)
            steps: list[tuple[Kind, str]] = [("set", session), ("delete", session)]
            steps += [("get", session), ("incr", COUNTER), ("incr", COUNTER), ("add", LOCK)]
            if self._call(*self._dice.choice(steps)) and self.calls[-1].key == LOCK:
                self._call("touch", LOCK)
                time.sleep(self._pause)
                self._call("delete", LOCK)
            time.sleep(self._pause if self.calls[-1].known else _PAUSE_AFTER_A_FAILURE)

    def look(self) -> None:
        for key in *self._own, COUNTER:
            self._call("get", key)

    def _call(self, kind: Kind, key: str) -> Any:
        call = Call(kind, key, time.monotonic(), math.inf, self._node)
        self.calls.append(call)
        arguments, options = [key], {}
        if kind in ("set", "add"):
            call.value = f"{self._node}/{len(self.calls)}"
            arguments.append(call.value)
        if kind in ("add", "touch"):
            call.ttl = options["ttl"] = _LOCK_TTL
        try:
            call.answer = getattr(self._subject.stored, kind)(*arguments, **options)
            call.known = kind != "set" or call.answer
        except self._subject.unreachable:
            call.known = False
        call.ended = time.monotonic()
        if not call.answer and self._subject.health()[0] == "outage":
            call.known = False  # False and None are also what a call answers in an outage.
        return call.answer

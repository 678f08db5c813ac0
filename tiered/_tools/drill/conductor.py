"""Runs one scenario on two fleets at once, tiered's and a plain one, and gathers their histories.

Both use the same Redis, so that the same fault strikes both at the same moment.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from tiered._rig import RedisServer
from tiered._tools.drill.fleet.lifetimes import Expiry
from tiered._tools.drill.fleet.node import Brief
from tiered._tools.drill.fleet.processes import NodeProcesses
from tiered._tools.drill.fleet.shop import Shop
from tiered._tools.drill.fleet.subjects import CacheAside, Tiered
from tiered._tools.drill.fleet.workload import Surge
from tiered._tools.drill.history import Cut, History
from tiered._tools.drill.linearizability import Call, Kind
from tiered._tools.drill.plan import Plan
from tiered._tools.drill.report.model import Evidence, Progress
from tiered._tools.drill.spans import Span
from tiered._tools.drill.tuning import Tuning

T = TypeVar("T")

_WARM_A_KEY, _WARM_A_BYTE = 100e-6, 10e-9
"""About how many seconds warming up takes, for each node."""


@dataclass(frozen=True)
class Scenario:
    phase: str
    """What to call the time in which the fault lasts."""
    story: str
    script: Callable[["Conductor"], None]
    """Starts the servers, causes the fault, mends it, and proves that it took effect."""
    surge: Surge | None = None
    expiry: Expiry | None = None
    plan: Mapping[str, Any] = field(default_factory=dict)
    """Where its workload differs from the usual one. Options win over it."""
    remedy: Callable[[Plan], dict[str, Any]] = lambda plan: {}
    """The settings made for this fault. They apply only where the user gives no file."""
    routine: bool = False
    """Redis loses nothing, so its entries must last. Few of them may fit the local tier."""
    subject: type[Tiered] = Tiered

    @property
    def name(self) -> str:
        return self.script.__name__.replace("_", "-")


def scenario(phase: str, story: str, **details: Any) -> Callable[..., Scenario]:
    """Makes a scenario of the script below it."""
    return partial(Scenario, phase, story, **details)


class Conductor:
    """What a scenario's script works with. `patience` is how long the nodes get to recover."""

    def __init__(
        self, scenario: Scenario, plan: Plan, tuning: Tuning, patience: float, show: Progress
    ) -> None:
        self._scenario, self.plan, self._tuning, self._patience = scenario, plan, tuning, patience
        self._show, self._phase, self._resources = show, "starting", ExitStack()
        self.history, self.baseline = History(), History()
        self.shops: list[Shop] = []
        self.evidence: list[Evidence] = []

    def run(self) -> None:
        """Every process and file is gone when this returns or raises."""
        with self._resources:
            self._report()
            # First, so that they import while the servers start.
            self._nodes = NodeProcesses(2 * self.plan.nodes, self._resources, self._report)
            self._scenario.script(self)
            if self._phase != "after":
                self.finish()

    def own(self, resource: AbstractContextManager[T]) -> T:
        """Start a server or a proxy that lasts as long as the drill."""
        return self._resources.enter_context(resource)

    def start(self, url: str, first_url: str | None = None) -> None:
        """Warm the caches and start the workload. Node 0 of each fleet may have its own URL."""
        scenario, plan = self._scenario, self.plan
        briefs = []
        for subject in scenario.subject, CacheAside:
            (home := self._nodes.directory / subject.__name__).mkdir()
            self.shops.append(self.own(closing(Shop(home, plan))))
            self.shops[-1].stock()
            shared = (home, plan, self._tuning, scenario.surge, scenario.expiry, self._patience)
            urls = [first_url or url, *[url] * (plan.nodes - 1)]
            briefs += [Brief(subject, number, each, *shared) for number, each in enumerate(urls)]
        self._nodes.tell(briefs)
        self._nodes.gather()
        # Entries that are to expire together need to know the start while they are loaded.
        warming = plan.keys * plan.nodes * (_WARM_A_KEY + plan.value_size * _WARM_A_BYTE)
        expected = time.monotonic() + (warming if scenario.expiry else 0)
        self._nodes.tell([expected] * len(briefs))
        self._nodes.gather(warming * 10)
        self.history.start = self.baseline.start = max(time.monotonic() + 0.05, expected)
        self._nodes.tell([self.history.start] * len(briefs))
        self._phase = "before"

    def await_fault(self) -> None:
        self.until(self.history.start + self.plan.into_fault(0))
        self._phase, self._began = self._scenario.phase, time.monotonic()
        self._report()

    def begin(self, servers: Any = None) -> Any:
        """Start the servers (by default, one Redis) and the workload, and wait for the fault."""
        servers = self.own(servers or RedisServer())
        self.start(servers.url)
        self.await_fault()
        return servers

    def hold(self, share: float = 1) -> None:
        """Wait until this share of the fault's time has passed."""
        self.until(self.history.start + self.plan.into_fault(share))

    def finish(self) -> History:
        """Let the workload run to its end. Returns the history of tiered's fleet."""
        self.hold()
        self._phase, self.window = "after", Span(self._began, time.monotonic())
        own, plain, size = self.history, self.baseline, self.plan.nodes
        self.until(own.start + self.plan.duration)
        for index, part in enumerate(self._nodes.gather(self._patience)):
            (own if index < size else plain).absorb(part)
        own.versions, plain.versions = (shop.versions() for shop in self.shops)
        plain.cuts, plain.slowdowns, plain.setbacks = own.cuts, own.slowdowns, own.setbacks
        return own

    def prove(self, seen: object, what: str) -> None:
        self.evidence.append(Evidence(what, bool(seen)))

    @contextmanager
    def cutting(self, *only: int, **details: Any) -> Iterator[None]:
        """Tells the judge that these nodes, or all, are without Redis meanwhile. See `Cut`."""
        began, nodes = time.monotonic(), only or tuple(range(self.plan.nodes))
        yield
        self.history.cuts.append(Cut(nodes, began, time.monotonic(), **details))

    @contextmanager
    def causing(self, kind: Kind, *keys: str, since: float | None = None) -> Iterator[None]:
        """Tells the judge of stored values what happens meanwhile, to these keys or to all."""
        began = since or time.monotonic()
        yield
        self.history.setbacks += [Call(kind, k, began, time.monotonic()) for k in keys or [None]]

    def until(self, moment: float) -> None:
        while (left := moment - time.monotonic()) > 0:
            self._report()
            time.sleep(min(left, 0.05))

    def _report(self) -> None:
        elapsed = max(time.monotonic() - self.history.start, 0) if self.history.start else 0
        self._show(self._phase, elapsed, self.plan.duration)

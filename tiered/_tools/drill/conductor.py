"""Runs one scenario on two fleets at once, and gathers their histories."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import islice
from typing import NamedTuple

from tiered._base.errors import TieredError
from tiered._rig.sandbox import Sandbox
from tiered._tools.drill.fleet.faults import Stage
from tiered._tools.drill.fleet.node import Brief
from tiered._tools.drill.fleet.processes import NodeProcess, start_nodes
from tiered._tools.drill.fleet.shop import Shop
from tiered._tools.drill.fleet.subjects import SUBJECTS
from tiered._tools.drill.history import History
from tiered._tools.drill.plan import Plan
from tiered._tools.drill.report.model import Evidence, Progress
from tiered._tools.drill.scenarios import Scenario
from tiered._tools.drill.spans import Span
from tiered._tools.drill.tuning import Tuning

_GIVE_UP = 120.0
"""Seconds that a node may be late with an answer."""
_WARM_A_KEY, _WARM_A_BYTE = 100e-6, 10e-9
"""About how many seconds warming up takes, for each node."""


class Run(NamedTuple):
    histories: dict[str, History]
    window: Span
    """The fault's phase."""
    mended: float
    evidence: list[Evidence]


class Conductor:
    def __init__(self, scenario: Scenario, plan: Plan, show: Callable[[Progress], None]) -> None:
        self._scenario, self._plan, self._show = scenario, plan, show
        self._nodes: dict[str, list[NodeProcess]] = {}
        self._shops: dict[str, Shop] = {}
        self._phase = "starting"
        self._counts: deque[tuple[float, dict[str, int]]] = deque(maxlen=20)

    def run(self, tuning: Tuning, patience: float) -> Run:
        """Every process and file is gone when this returns or raises."""
        scenario, plan = self._scenario, self._plan
        with ExitStack() as resources:
            self._stage = stage = Stage(plan, resources, self._report)
            self._report()
            home = resources.enter_context(closing(Sandbox())).directory
            # First, so that they import while the servers start.
            names = [f"{subject} node {n}" for subject in SUBJECTS for n in range(plan.nodes)]
            nodes = iter(start_nodes(names, home / "nodes.log", resources))
            fault = scenario.fault(stage)
            for subject in SUBJECTS:
                (home / subject).mkdir()
                self._shops[subject] = resources.enter_context(closing(Shop(home / subject, plan)))
                self._shops[subject].stock()
                self._nodes[subject] = list(islice(nodes, plan.nodes))
                shared = (home / subject, plan, tuning, scenario.surge, scenario.expiry, patience)
                instead = scenario.subject if subject == "tiered" else None
                for number, node in enumerate(self._nodes[subject]):
                    node.tell(Brief(subject, number, fault.urls[number], *shared, instead))
            stage.shops = list(self._shops.values())
            self._gather()
            # Entries that are to expire together need to know the start while they are loaded.
            warming = plan.keys * plan.nodes * (_WARM_A_KEY + plan.value_size * _WARM_A_BYTE)
            expected = time.monotonic() + (warming if scenario.expiry else 0)
            self._tell(expected)
            self._gather(warming * 10)
            stage.start = max(time.monotonic() + 0.05, expected)
            self._tell(stage.start)

            self._phase = "before"
            stage.until(plan.fault_begins * 0.2)
            fault.prepare()
            stage.until(plan.fault_begins)
            self._phase, began = scenario.phase, time.monotonic()
            fault.strike()
            self._phase, window = "after", Span(began, time.monotonic())
            stage.until(plan.duration)

            histories = {}
            for subject, parts in self._gather(patience).items():
                versions = self._shops[subject].versions()
                histories[subject] = History(
                    stage.start,
                    versions=versions,
                    cuts=fault.cuts,
                    slowdowns=fault.slowdowns,
                    setbacks=fault.setbacks,
                )
                for part in parts:
                    histories[subject].absorb(part)
            fault.review(histories["tiered"], window)
            mended = max((cut.ended for cut in fault.cuts), default=window.ended)
            return Run(histories, window, mended, fault.evidence)

    def _tell(self, message: object) -> None:
        for nodes in self._nodes.values():
            for node in nodes:
                node.tell(message)

    def _gather(self, patience: float = 0) -> dict[str, list[History]]:
        deadline = time.monotonic() + patience + _GIVE_UP

        def meanwhile() -> None:
            self._report()
            if time.monotonic() > deadline:
                raise TieredError(f"A node of the drill has hung for {_GIVE_UP:g} s")

        return {
            subject: [node.answer(meanwhile) for node in nodes]
            for subject, nodes in self._nodes.items()
        }

    def _report(self) -> None:
        now, start = time.monotonic(), self._stage.start
        rates = {}
        if start:
            counts = {subject: shop.queries() for subject, shop in self._shops.items()}
            then, earlier = self._counts[0] if self._counts else (start, counts)
            self._counts.append((now, counts))
            rates = {
                name: (counts[name] - earlier[name]) / max(now - then, 0.05) for name in counts
            }
        elapsed = min(max(now - start, 0), self._plan.duration) if start else 0
        self._show(Progress(self._scenario.name, self._phase, elapsed, self._plan.duration, rates))

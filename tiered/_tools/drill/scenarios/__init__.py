"""The scenarios that `tiered drill` knows."""

from importlib.util import find_spec

from tiered._tools.drill.conductor import Scenario
from tiered._tools.drill.scenarios import outages, servers, traffic

SCENARIOS = {
    each.name: each
    for module in (outages, servers, traffic)
    for each in vars(module).values()
    if isinstance(each, Scenario) and (each is not outages.outbox or find_spec("sqlalchemy"))
}
TOUR = ("redis-kill", "hot-key", "rollback", "maintenance")
TOUR_DURATION = 8.0

"""The checker, on made-up histories: each promise is broken, and then only nearly broken."""

import ast
import math
from pathlib import Path

import pytest
from msgspec.structs import replace

from tiered._tools.drill import judge
from tiered._tools.drill.history import (
    ABSENT,
    Cut,
    Failure,
    History,
    Load,
    RecordedRead,
    RecordedWrite,
    Sample,
    Version,
)
from tiered._tools.drill.judge.figures import Figures, excused_loads
from tiered._tools.drill.judge.machine import overload
from tiered._tools.drill.judge.promises import Bounds
from tiered._tools.drill.linearizability import Call
from tiered._tools.drill.spans import Span

BOUNDS = Bounds(coherence_window=1, redis_timeout=0.5, recovery=30, stale_ttl=3600)
END = 60


class Story:
    """Two nodes and 100 warm keys. Every row's digest is its version."""

    def __init__(self):
        self.history = History()
        self.outages, self.pending, self.stalls = [], [], []
        for key in range(100):
            self.history.versions.append(Version(key, 1, 1, -2))
            self.history.loads.append(Load(0, key, -1, -1, -1, 1, 300))

    def write(self, node, at, key=0, version=2, delivered=True):
        """Commits at `at`. The invalidation returns 0.1 s later."""
        self.history.versions.append(Version(key, version, version, at - 0.01))
        self.history.writes.append(RecordedWrite(node, key, version, at, at + 0.1, delivered))

    def read(self, node, at, version=1, key=0, took=0.001, **fields):
        fields = {"digest": version, "source": "local"} | fields
        self.history.reads.append(RecordedRead(node, key, at, at, at + took, version, **fields))

    def load(self, node, at, key=0, took=0.2, version=1, ttl=300):
        self.history.loads.append(Load(node, key, at, at, at + took, version, ttl))

    def cut(self, began, ended, nodes=(0, 1), forgets=False, witnessed=False):
        self.history.cuts.append(Cut(nodes, began, ended, forgets, witnessed=witnessed))
        self.outages += [(node, began + 0.1, ended - 0.1) for node in nodes]

    def side(self, mended=20, **bounds):
        def during(spans, node, at):
            return any(node == who and began <= at <= ended for who, began, ended in spans)

        self.history.samples = [
            Sample(
                node,
                at,
                at,
                "outage" if during(self.outages, node, at) else "ok",
                int(during(self.pending, node, at)),
            )
            for node in (0, 1)
            for at in (tick / 20 for tick in range(END * 20))
            if not during(self.stalls, node, at)
        ]
        figures = Figures(self.history, replace(BOUNDS, **bounds), promised=True)
        return figures.side(END, "fault", Span(10, 20), mended)

    def broken(self, **bounds):
        return {each.promise: each.count for each in self.side(**bounds).broken_promises}


@pytest.fixture
def story():
    return Story()


@pytest.mark.parametrize(("at", "broken"), [(5.09, {}), (5.11, {1: 1})])
def test_a_node_reads_its_own_writes(story, at, broken):
    story.write(0, 5)
    story.read(0, at)
    assert story.broken() == broken


def test_an_outage_does_not_excuse_missing_ones_own_write(story):
    story.cut(10, 20)
    story.write(0, 12, delivered=False)
    story.read(0, 13, stale=True)
    story.read(1, 13, stale=True)
    assert story.broken() == {1: 1}


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize(("at", "broken"), [(6.09, {}), (6.11, {2: 1})])
def test_other_nodes_have_exactly_the_coherence_window(story, at, stale, broken):
    story.write(0, 5)
    story.read(1, at, stale=stale)
    assert story.broken() == broken


def test_a_pause_does_not_extend_the_coherence_window(story):
    story.write(0, 5)
    story.stalls.append((1, 4, 8))
    story.read(1, 8)
    assert story.broken() == {2: 1}


def test_an_allowed_old_answer_is_stale_and_has_an_age(story):
    story.write(0, 5)
    story.read(1, 5.5)
    story.read(1, 7)
    story.read(1, 4, stale=True)
    total = story.side().total
    assert (total.stale_reads, total.outdated_reads, total.wrong_reads) == (2, 1, 1)
    assert total.max_stale_age == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("written", "at", "broken"), [(12, 19, {}), (12, 20.9, {}), (12, 21.1, {2: 1}), (5, 15, {2: 1})]
)
def test_a_cut_off_node_is_excused_only_for_what_it_could_not_hear(story, written, at, broken):
    story.cut(10, 20, nodes=(1,))
    story.write(0, written)
    story.read(1, at, stale=True)
    assert story.broken() == broken


def test_a_cut_off_node_may_not_pass_an_old_value_off_as_fresh(story):
    story.cut(10, 20, nodes=(1,))
    story.load(1, 11, took=2)
    story.write(0, 12)
    story.read(1, 13.9)
    assert story.broken() == {}
    story.read(1, 15)
    assert story.broken() == {3: 1}


def test_the_cut_of_one_node_does_not_excuse_another(story):
    story.cut(10, 20, nodes=(0,))
    story.write(0, 9.5)
    story.read(1, 15, stale=True)
    assert story.broken() == {2: 1}


def test_a_starved_redis_is_an_outage_though_the_drill_did_not_cause_it(story):
    story.outages.append((1, 5.5, 8))
    story.write(0, 5)
    story.read(1, 7.5, stale=True)
    assert story.broken() == {}


def test_a_load_that_lost_the_race_is_a_stale_fill(story):
    story.load(1, 4.9, took=0.5)
    story.write(0, 5)
    story.read(0, 6, source="redis")
    assert story.broken() == {3: 1}


@pytest.mark.parametrize(("at", "broken"), [(25.9, {}), (26.2, {6: 1})])
def test_a_queued_invalidation_counts_from_its_delivery(story, at, broken):
    story.cut(10, 20, nodes=(0,))
    story.write(0, 12, delivered=False)
    story.pending.append((0, 12, 25))
    story.read(1, at, source="redis")
    assert story.broken() == broken


def test_an_invalidation_that_stays_queued_is_lost(story):
    story.write(0, 12, delivered=False)
    story.pending.append((0, 12, math.inf))
    assert story.broken() == {6: 1}
    assert story.side().recovery is None


@pytest.mark.parametrize(
    ("written", "at", "stale", "broken"),
    [
        (12, 40, True, {}),
        (12, 40, False, {6: 1}),
        (12, 52, True, {6: 1}),
        (5, 40, True, {6: 1}),
        (25, 40, True, {2: 1}),
    ],
)
def test_after_a_lost_log_marked_values_stand_in_for_recovery(story, written, at, stale, broken):
    story.cut(10, 20, forgets=True)
    story.write(0, written)
    story.read(1, at, stale=stale)
    assert story.broken() == broken


@pytest.mark.parametrize(
    ("at", "stale", "broken"),
    [(6.9, False, {}), (8, False, {2: 1}), (16.9, True, {}), (18, True, {2: 1})],
)
def test_a_value_lives_for_its_ttl_and_stands_in_for_stale_ttl(story, at, stale, broken):
    story.write(0, 1)
    story.load(0, 2, took=0, version=2, ttl=5)
    story.read(1, at, version=2, stale=stale)
    assert story.broken(stale_ttl=10) == broken


def test_a_witness_has_no_such_stand_ins_unless_it_was_paused(story):
    story.cut(10, 20, forgets=True, witnessed=True)
    story.write(0, 12)
    story.read(1, 40, stale=True)
    assert story.broken() == {6: 1}
    story.stalls.append((1, 9, 15))
    assert story.broken() == {}


def test_false_absents(story):
    story.read(0, 1, ABSENT, key=999, source="bloom")
    story.write(0, 5, key=500, version=1)
    story.read(1, 4, ABSENT, key=500, source="bloom")
    story.read(1, 5.5, ABSENT, key=500, source="bloom")
    assert story.broken() == {}
    story.read(1, 7, ABSENT, key=500, source="bloom")
    story.read(1, 7, ABSENT, key=3, source="bloom")
    assert story.broken() == {7: 2}


def test_values_that_the_database_never_held(story):
    story.write(0, 5)
    story.read(0, 1, digest=123)
    story.read(0, 1, version=9)
    story.read(0, 1, version=2, source="origin")
    story.read(0, 6, version=2)
    assert story.broken() == {8: 4}


@pytest.mark.parametrize("node", [0, 1])
def test_two_loads_of_one_key_need_an_invalidation_between_them(story, node):
    story.load(0, 5, took=0.5)
    story.load(node, 5.3)
    story.load(node, 5.3, key=1)
    assert story.broken() == {4: 1}
    story.write(1, 5.1)
    assert story.broken() == {}


def test_in_an_outage_each_node_loads_once(story):
    story.cut(10, 20)
    story.load(0, 15)
    story.load(1, 15.1)
    assert story.broken() == {}
    story.load(1, 15.2)
    assert story.broken() == {4: 1}


@pytest.mark.parametrize(("key", "broken"), [(0, {}), (1, {4: 1})])
def test_a_dead_shard_excuses_two_loads_of_its_own_keys_only(story, key, broken):
    story.history.cuts.append(Cut((0, 1), 10, 20, keys=frozenset([0])))
    story.load(0, 15, key)
    story.load(1, 15.1, key)
    assert story.broken() == broken


@pytest.mark.parametrize("key", [0, 1])
def test_a_dead_shard_excuses_no_missed_invalidation(story, key):
    story.history.cuts.append(Cut((0, 1), 10, 20, keys=frozenset([0])))
    story.write(0, 12, key)
    story.read(1, 15, key=key, stale=True)
    assert story.broken() == {2: 1}


def test_a_call_that_a_stall_kept_from_its_lease_may_load_alone(story):
    story.load(0, 5.4, took=0.3)
    story.history.loads.append(Load(1, 0, 5, 5.6, 5.7, 1, 300))
    assert story.broken() == {4: 1}
    story.stalls.append((1, 5.1, 5.5))
    assert story.broken() == {}


@pytest.mark.parametrize(("asked", "broken"), [(5.05, {}), (5.15, {4: 1})])
def test_a_slow_redis_excuses_only_a_call_that_spent_its_whole_timeout(story, asked, broken):
    story.history.slowdowns.append((4, 8))
    story.load(0, 5.4, took=0.3)
    story.history.loads.append(Load(1, 0, asked, 5.6, 5.7, 1, 300))
    assert story.broken() == broken


def test_a_delayed_second_invalidation_allows_a_load_too(story):
    story.write(1, 4)
    story.load(0, 5)
    story.load(1, 5.1)
    assert story.broken() == {4: 1}
    assert story.broken(invalidate_again_after=1) == {}


def test_local_only_nodes_share_no_loads(story):
    story.load(0, 5)
    story.load(1, 5.1)
    assert story.broken(shares_loads=False) == {}


def test_only_the_origins_errors_keep_the_promise(story):
    story.read(0, 12, failure=Failure("Overloaded", "", True))
    assert (story.broken(), story.side().total.errors) == ({}, 1)
    story.read(0, 12, failure=Failure("ConnectionError", "refused", False))
    assert (story.broken(), story.side().total.errors) == ({5: 1}, 2)


@pytest.mark.parametrize(
    ("at", "took", "broken"), [(10.01, 0.6, {}), (10.01, 1.5, {5: 1}), (15, 0.5, {5: 1})]
)
def test_a_call_waits_the_timeout_and_in_a_known_outage_not_at_all(story, at, took, broken):
    story.cut(10, 20)
    story.read(0, at, took=took, stale=True)
    assert story.broken() == broken


def test_a_stall_or_a_load_is_no_wait_for_redis(story):
    story.cut(10, 20)
    story.stalls.append((0, 15, 17))
    story.read(0, 15, took=2, stale=True)
    story.load(1, 15, took=2, version=None)
    story.read(1, 15, took=2, stale=True)
    assert story.broken() == {}


@pytest.mark.parametrize("setting", ["max_loads", "outage_max_loads"])
def test_concurrent_loads_stay_within_their_limit(story, setting):
    story.cut(10, 20)
    for key in range(5):
        story.load(0, 15, key)
    assert story.broken(**{setting: 5}) == {}
    assert story.broken(**{setting: 4}) == {5: 1}


@pytest.mark.parametrize("setting", ["load_rate", "outage_refresh_rate"])
def test_the_rate_of_loads_stays_within_its_limit(story, setting):
    story.cut(10, 20)
    for key in range(90):
        story.read(0, 1, key=key)
        story.load(0, 11 + key / 10, key, took=0.01)
    assert story.broken(**{setting: 10}) == {}
    assert story.broken(**{setting: 7}) == {5: 1}


def test_a_loader_runs_in_its_callers_thread(story):
    story.history.loads.append(Load(0, 0, None, 5, 5.1, 1, 300))
    assert story.broken() == {9: 1}
    assert story.broken(detaches_loads=True) == {}


def test_figures_are_counted_by_phase_and_from_when_a_read_fell_due(story):
    for index in range(100):
        story.load(0, 12 + index / 200, key=index, took=0.001)
        story.history.reads.append(
            RecordedRead(0, index, 15, 15 + index / 100, 15 + index / 100, 1, 1, "local")
        )
    before, fault, after = story.side().phases
    assert (before.reads, fault.reads, after.reads) == (0, 100, 0)
    assert (fault.loads_per_second, fault.peak_loads_per_second) == (10, 100)
    assert (fault.p50, fault.p99) == pytest.approx((0.49, 0.98))


def test_recovery_lasts_until_the_last_node_is_back_and_errors_end(story):
    story.cut(10, 20)
    story.outages.append((1, 19, 22))
    story.read(0, 22.2, took=0.8, failure=Failure("DatabaseError", "", True))
    story.outages.append((0, 40, 41))
    assert story.side().recovery == pytest.approx(3)
    story.outages.append((1, 22, math.inf))
    assert story.side().recovery is None


def test_which_loads_are_not_held_against_the_cache(story):
    story.cut(10, 20, nodes=(0,))
    for node, at in (0, 15), (0, 20.4), (1, 20.4), (0, 20.6):
        story.load(node, at)
    story.write(0, 5)
    assert excused_loads(story.history, BOUNDS) == 1
    assert excused_loads(story.history, BOUNDS, expiry=16) == 2
    assert excused_loads(story.history, replace(BOUNDS, invalidate_again_after=1)) == 2


@pytest.mark.parametrize(
    ("stalls", "late", "get", "sign"),
    [
        ([(5, 5.8), (7, 7.8), (9, 9.8)], 10, 0.04, None),
        ([(5, 5.8), (7, 7.8), (9, 9.8), (11, 11.8)], 0, 0, "not run for 3."),
        ([(5, 6.2)], 0, 0, "not run for 1."),
        ([], 11, 0, "11% of requests"),
        ([], 0, 3, "GET took 3000 ms"),
    ],
)
def test_signs_of_a_busy_machine(story, stalls, late, get, sign):
    story.stalls += [(1, *stall) for stall in stalls]
    story.history.lags = [0.06] * late + [0.04] * (100 - late)
    story.read(0, 1, took=get, source="redis")
    for at in 11, 12:  # The fault may slow Redis.
        story.read(0, at, took=5, source="redis")
    story.side()
    signs = list(overload(History(), story.history, END, fault=10))
    assert [sign in each for each in signs] == [True] if sign else not signs


@pytest.mark.parametrize(
    ("at", "took", "broken"),
    [(5, 0.01, {12: 1}), (5, 0.5, {}), (15, 0.01, {}), (25, 0.01, {12: 1})],
)
def test_a_session_may_be_missed_only_while_redis_does_not_answer(story, at, took, broken):
    story.cut(10, 20)
    story.history.stored += [
        Call("set", "session", 1, 1.1, 0, "ann", answer=True),
        Call("get", "session", at, at + took, 1),
    ]
    assert story.broken() == broken


@pytest.mark.parametrize(("at", "broken"), [(20.5, {}), (21.5, {12: 1})])
def test_a_queued_logout_holds_a_window_after_the_outage(story, at, broken):
    story.cut(10, 20)
    story.history.stored += [
        Call("set", "session", 1, 1.1, 0, "ann", answer=True),
        Call("delete", "session", 12, 12.1, 0, answer=False),
        Call("get", "session", at, at + 0.01, 1, answer="ann"),
    ]
    assert story.broken() == broken


def test_the_checker_imports_nothing_of_the_cache():
    drill = Path(judge.__file__).parents[1]
    shared = ["history", "linearizability", "spans", "report/model"]
    imported = {
        getattr(node, "module", None) or node.names[0].name
        for path in [*drill.glob("judge/*.py"), *(drill / f"{name}.py" for name in shared)]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    ours = {name for name in imported if name.startswith("tiered") and ".judge" not in name}
    assert ours == {f"tiered._tools.drill.{name.replace('/', '.')}" for name in shared}

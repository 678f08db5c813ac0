"""`tiered drill live` on nodes that run in the test's process."""

import json
import signal
import subprocess
import threading
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from drilling import COMMAND, failed
from support import eventually

from tiered import Cache
from tiered._fleet.messages import Drill
from tiered._tools.cli.main import main
from tiered._tools.drill.live import figures
from tiered._tools.drill.plan import Thresholds
from tiered._tools.drill.verdict import checks
from tiered._tools.operator.operator import Operator

NAME = "<b>web-1</b>"


@pytest.fixture
def nodes(server):
    """One node that allows drills and one that does not, both taking traffic."""
    done = threading.Event()

    def traffic():
        while not done.wait(0.02):
            for cache in caches:
                for key in range(5):
                    cache.namespace("products", stale_ttl=600).get_or_load(key, str)

    with ExitStack() as stack, Operator(server.url, "tiered") as operator:
        caches = [
            stack.enter_context(Cache(server.url, node_name=name, allow_drills=name == NAME))
            for name in (NAME, "web-2")
        ]
        thread = threading.Thread(target=traffic)
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)
        eventually(lambda: sum(bool(node.stats) for node in operator.nodes()) == 2)
        yield caches


@pytest.fixture
def start(server):
    with ExitStack() as stack:

        def start(*options):
            process = subprocess.Popen(
                [*COMMAND, "live", "--url", server.url, "--before", "0", "--json", *options],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def cut_off(cache):
    return "drill" in (cache.health().cause or "") and cache.health().state == "outage"


def test_ctrl_c_ends_it_early_and_still_reports(nodes, start, tmp_path):
    willing, other = nodes
    page = tmp_path / "live.html"
    command = start("--for", "10m", "--after", "3", "--max-stale", "0", "--report", str(page))
    assert any("cut off" in line for line in command.stderr)
    eventually(lambda: cut_off(willing) and willing.stats().stale_served > 20)
    assert not cut_off(other)
    command.send_signal(signal.SIGINT)
    [drill] = json.loads(command.stdout.read())["drills"]
    assert not cut_off(willing)
    assert command.wait() == 1 and "stale" in failed(drill) <= {"stale", "recovery"}
    assert "outage_refresh_rate" in drill["advice"][0]
    assert drill["plan"]["names"] == [NAME] and drill["baseline"] is None
    assert drill["settings"] == {"products.stale_ttl": 600}
    fault = drill["tiered"]["phases"][1]
    assert fault["reads"] >= fault["stale_reads"] > 0 == fault["errors"]
    assert fault["p99"] > 0
    assert "ended early" in drill["notes"][-1]
    html = page.read_text(encoding="utf-8")
    assert "&lt;b&gt;web-1" in html and NAME not in html


def test_nodes_end_it_themselves_when_the_command_dies(nodes, start, server, capsys):
    live = ["drill", "live", "--url", server.url]
    assert main([*live, "--for", "5s", "--node", "web-2"]) == 2
    assert "allow_drills" in capsys.readouterr().err
    command = start("--for", "2s", "--node", NAME)
    eventually(lambda: cut_off(nodes[0]), timeout=30)
    command.kill()
    eventually(lambda: not cut_off(nodes[0]))
    assert main([*live, "--end"]) == 0
    assert "No drill is on" in capsys.readouterr().out


def test_another_shell_can_end_it(nodes, start, server, capsys):
    start("--for", "10m")
    eventually(lambda: cut_off(nodes[0]), timeout=30)
    assert main(["drill", "live", "--url", server.url, "--end", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ended"]
    eventually(lambda: not cut_off(nodes[0]))


def test_the_nodes_counts_add_up_by_phase():
    total = Counter()

    def report(at, drill, state, **counts):
        total.update(counts)
        fields = {"pending": 0, "unlisted": 0, "latency": (at / 100, 1)}
        return SimpleNamespace(
            time=100 + at, drill=drill, state=state, stats={"a": dict(total)}, **fields
        )

    reports = [
        report(-2, None, "ok", local_hits=9999),
        report(0, None, "ok", local_hits=5),
        report(1, "id", "outage", local_hits=100),
        report(3, None, "outage", stale_served=150, misses=50, loads=40, load_errors=4),
        report(4, None, "outage", stale_served=100),
        report(5, None, "recovering", local_hits=100, loads=2),
    ]
    order = Drill("id", 100, (), 1, 2, 2)
    record = figures.Record(order, reports[0])
    for each in reports:
        record.add(each)
    side = figures.side([record, record], order, healed=3)
    assert [(each.reads, each.errors, each.loads_per_second) for each in side.phases] == [
        (200, 0, 0),
        (400, 8, 40),
        (400, 0, 2),
    ]
    assert (side.total.peak_loads_per_second, side.phases[1].p99, side.recovery) == (40, 0.03, 2)
    assert side.timeline[1].sources == {"stale": 150, "origin": 46, "error": 4}


def test_a_burst_across_two_seconds_is_not_halved_and_untimed_loads_meet_no_limit():
    fields = {"pending": 0, "unlisted": 0, "latency": None, "state": "ok"}
    first, *later = (
        SimpleNamespace(time=100 + at, drill=drill, stats={"a": {"loads": loads}}, **fields)
        for at, drill, loads in [(0, None, 0), (0.5, "id", 0), (1.5, None, 90), (2.5, None, 90)]
    )
    record = figures.Record(order := Drill("id", 100, (), 0.5, 1, 2), first)
    for each in later:
        record.add(each)
    side = figures.side([record], order, healed=1.5)
    found = checks(side, [], Thresholds(max_origin_load=60, max_p99=1))
    assert {each.finding for each in found if not each.passed} >= {
        "a peak of 90 database loads a second (limit 60)",
        "no read was timed (limit 1 s)",
    }

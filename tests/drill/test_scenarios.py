"""Real drills, shortened."""

import argparse
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from drilling import SHORT, failed, run

from tiered._rig import RedisServer
from tiered._tools.cli.commands import drill as command
from tiered._tools.cli.main import main
from tiered._tools.drill import throwaway
from tiered._tools.drill.fleet import processes
from tiered._tools.drill.scenarios import SCENARIOS, TOUR

# What else a shortened scenario needs, and what it must show of plain Redis.
CASES = {
    # Long enough for a node to notice a silence.
    **dict.fromkeys(["redis-freeze", "partition", "subscriber-drop"], (["--duration", 3.5], None)),
    "outbox": (["--duration", 5, "--keys", 50], None),
    "sentinel-failover": (["--duration", 4], None),
    "cluster-shard-loss": (["--duration", 3], None),
    "maintenance": (
        ["--duration", 6.5, "--keys", 1000],
        lambda tiered, plain: tiered.loads_per_second < 60,
    ),
    "mass-expiry": (["--keys", 600], None),
    "hot-key": (
        [],
        lambda tiered, plain: tiered.loads_per_second * 3 < plain.loads_per_second,
    ),
    "penetration": (
        [],
        lambda tiered, plain: tiered.loads_per_second * 3 < plain.loads_per_second,
    ),
    "origin-down": (["--keys", 100], lambda tiered, plain: plain.errors),
    "rollback": (["--writes", "20%"], lambda tiered, plain: plain.wrong_reads),
    "write-race": (["--origin-latency", "150ms"], None),
}
# A drill mostly waits, so several run at a time, with others of their length.
LONG = [
    ["cluster-shard-loss", "cluster-reshard"],
    ["sentinel-failover", "maintenance", "outbox"],
    ["redis-freeze", "partition", "subscriber-drop"],
]
OTHERS = [name for name in SCENARIOS if not any(name in each for each in [*LONG, ["redis-kill"]])]
GROUPS = LONG + [OTHERS[first : first + 2] for first in range(0, len(OTHERS), 2)]
# A drill that the machine was too busy to judge is run again, and then shows as skipped.
TRIES = 2


def test_redis_kill_passes_with_a_plain_install(tmp_path):
    (tmp_path / "rich.py").write_text("raise ImportError")
    page = tmp_path / "report.html"
    for _ in range(TRIES):
        result = run(
            *("redis-kill", "--duration", 4, "--rate", 400, "--json", "--report", page),
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
        )
        if result.returncode != 3:
            break
    else:
        pytest.skip("NOT JUDGED, since the machine was too busy: redis-kill")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    [drill] = report["drills"]
    assert (report["version"], report["passed"]) == (1, True)
    tiered, plain = drill["tiered"], drill["baseline"]
    assert [phase["name"] for phase in tiered["phases"]] == ["before", "Redis dead", "after"]
    assert tiered["total"]["reads"] == plain["total"]["reads"] > 1400
    assert tiered["total"]["wrong_reads"] == 0 < tiered["total"]["stale_reads"]
    assert tiered["total"]["errors"] == 0
    assert tiered["phases"][1]["loads_per_second"] * 2 < plain["phases"][1]["loads_per_second"]
    assert page.read_text(encoding="utf-8").count("<svg") == 8


@pytest.fixture
def never_busy(monkeypatch):
    """For failures that show on any machine."""
    monkeypatch.setattr(throwaway, "overload", lambda *_: [])


def test_redis_kill_fails_with_no_local_tier_and_never_uses_the_files_url(
    tmp_path, never_busy, monkeypatch, capfd
):
    with socket.create_server(("127.0.0.1", 0)) as users_redis:
        url = f"redis://:hunter2@127.0.0.1:{users_redis.getsockname()[1]}/0"
        file = tmp_path / "tiered.toml"
        file.write_text(f'url = "{url}"\n[defaults]\ntiers = "redis"\noutage_max_loads = "none"')
        options = ("--config", file, "--origin-capacity", 60, "--report", tmp_path / "page.html")
        monkeypatch.setenv("TIERED_URL", url)
        code = main(["drill", "redis-kill", *SHORT, *map(str, options)])
        users_redis.setblocking(False)
        with pytest.raises(BlockingIOError):
            users_redis.accept()
    out, err = capfd.readouterr()
    assert code == 1, out + err
    for text in ("FAILED  redis-kill", "FAIL  a peak of", "ok    no promise", 'Set tiers = "both"'):
        assert text in out
    assert "Set outage_max_loads" in out
    everything = out + err + (tmp_path / "page.html").read_text()
    assert "hunter2" not in everything and "\x1b" not in everything


def is_judged(name):
    parser = argparse.ArgumentParser()
    command.register(parser.add_subparsers())
    options, differs = CASES.get(name, ([], None))
    [drill] = command._throwaway(parser.parse_args(["drill", name, *SHORT, *map(str, options)]))
    failures = [check.finding for check in drill.checks if not check.passed]
    assert drill.evidence and drill.verdict != "failed", (name, failures)
    if drill.passed and differs:
        assert differs(drill.tiered.total, drill.baseline.total), name
    return drill.passed


@pytest.mark.parametrize("names", GROUPS, ids="+".join)
def test_tiered_passes(names):
    with ThreadPoolExecutor() as pool:
        for _ in range(TRIES):
            judged = pool.map(is_judged, names)
            names = [name for name, done in zip(names, judged, strict=True) if not done]
    if names:
        pytest.skip(f"NOT JUDGED, since the machine was too busy: {', '.join(names)}")


def test_a_cache_that_breaks_promises_fails(monkeypatch, capsys):
    """A plain cache-aside, with a counter that is stuck, takes tiered's place in the nodes."""
    impostor = (
        "from tiered._tools.drill.fleet import subjects\n"
        "subjects._PlainValues.incr = lambda self, key: 1\n"
        "subjects.Tiered = type('Impostor', (subjects.CacheAside,), {'prefix': 'impostor'})\n"
    )
    monkeypatch.setattr(processes, "_MAIN", impostor + processes._MAIN)
    assert main(["drill", "rollback", *SHORT, "--writes", "20%"]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert '"no lost invalidation" was broken' in text and "a fault in tiered" in text
    assert '"stored values are kept" was broken' in text


def test_the_tours_maintenance_fails_if_the_entries_do_not_last(never_busy, monkeypatch, capsys):
    start = RedisServer.start
    monkeypatch.setattr(RedisServer, "start", lambda server, snapshot=None: start(server))
    assert "maintenance" in TOUR
    assert main(["drill", "maintenance", *SHORT, "--keys", "300", "--json"]) == 1
    [drill] = json.loads(capsys.readouterr().out)["drills"]
    assert "stored" in failed(drill) and drill["settings"] == {"local_size": 30}


def test_a_machine_that_falls_behind_gives_no_verdict(monkeypatch, capsys):
    """It takes 12 ms to hand a request to a thread, and one falls due every 10 ms."""
    sluggish = (
        "import time; from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "submit = Pool.submit\n"
        "Pool.submit = lambda *arguments: time.sleep(0.012) or submit(*arguments)\n"
    )
    monkeypatch.setattr(processes, "_MAIN", sluggish + processes._MAIN)
    assert main(["drill", "flush", *SHORT]) == 3
    text = " ".join(capsys.readouterr().out.split())
    assert "TOO BUSY flush" in text and "ms late" in text and "PASSED" not in text

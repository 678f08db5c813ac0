"""Real drills, shortened."""

import argparse
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from drilling import SHORT, run

from tiered._cli.commands import drill as command
from tiered._cli.main import main
from tiered._drill.fleet import processes
from tiered._drill.scenarios import SCENARIOS

# What else a shortened scenario needs, and what it must show of plain Redis.
CASES = {
    # Long enough for a node to notice a silence.
    **dict.fromkeys(["redis-freeze", "partition", "subscriber-drop"], (["--duration", 3.5], None)),
    "sentinel-failover": (["--duration", 4], None),
    "cluster-shard-loss": (["--duration", 3], None),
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
# A drill mostly waits, so two run at a time, the long ones together.
OTHERS = sorted(
    (name for name in SCENARIOS if name != "redis-kill"),
    key=lambda name: ("cluster" not in name, "--duration" not in CASES.get(name, [[]])[0]),
)
PAIRS = [OTHERS[first : first + 2] for first in range(0, len(OTHERS), 2)]


def test_redis_kill_passes_with_a_plain_install(tmp_path):
    (tmp_path / "rich.py").write_text("raise ImportError")
    page = tmp_path / "report.html"
    result = run(
        *("redis-kill", "--duration", 4, "--rate", 400, "--json", "--report", page),
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["version"], report["passed"]) == (1, True)
    [drill] = report["drills"]
    tiered, plain = drill["tiered"], drill["baseline"]
    assert [phase["name"] for phase in tiered["phases"]] == ["before", "Redis dead", "after"]
    assert tiered["total"]["reads"] == plain["total"]["reads"] > 1400
    assert tiered["total"]["errors"] == tiered["total"]["wrong_reads"] == 0
    assert tiered["phases"][1]["stale_reads"] > 0
    assert tiered["phases"][1]["loads_per_second"] * 2 < plain["phases"][1]["loads_per_second"]
    assert page.read_text(encoding="utf-8").count("<svg") == 4


def test_redis_kill_fails_with_no_local_tier_and_never_uses_the_files_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as users_redis:
        url = f"redis://:hunter2@127.0.0.1:{users_redis.getsockname()[1]}/0"
        file = tmp_path / "tiered.toml"
        file.write_text(f'url = "{url}"\n[defaults]\ntiers = "redis"\noutage_max_loads = "none"')
        options = ("--config", file, "--origin-capacity", 60, "--report", tmp_path / "page.html")
        result = run("redis-kill", *SHORT, *options, env=os.environ | {"TIERED_URL": url})
        users_redis.setblocking(False)
        with pytest.raises(BlockingIOError):
            users_redis.accept()
    assert result.returncode == 1, result.stdout + result.stderr
    for text in ("FAILED  redis-kill", "FAIL  a peak of", "ok    no promise", 'Set tiers = "both"'):
        assert text in result.stdout
    assert "Set outage_max_loads" in result.stdout
    everything = result.stdout + result.stderr + (tmp_path / "page.html").read_text()
    assert "hunter2" not in everything and "\x1b" not in everything


def rehearse(name):
    parser = argparse.ArgumentParser()
    command.register(parser.add_subparsers())
    options, differs = CASES.get(name, ([], None))
    [drill] = command._throwaway(parser.parse_args(["drill", name, *SHORT, *map(str, options)]))
    assert drill.evidence and drill.passed, (name, drill.checks, drill.tiered.broken_promises)
    assert not differs or differs(drill.tiered.total, drill.baseline.total), name


@pytest.mark.parametrize("names", PAIRS, ids="+".join)
def test_tiered_passes(names):
    with ThreadPoolExecutor() as pool:
        list(pool.map(rehearse, names))


def test_a_cache_that_breaks_promises_fails(monkeypatch, capsys):
    """A plain cache-aside takes tiered's place in the nodes."""
    impostor = (
        "from tiered._drill.fleet.subjects import SUBJECTS, CacheAside\n"
        "SUBJECTS['tiered'] = type('Impostor', (CacheAside,), {'prefix': 'impostor'})\n"
    )
    monkeypatch.setattr(processes, "_MAIN", impostor + processes._MAIN)
    assert main(["drill", "rollback", *SHORT, "--writes", "20%"]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert '"no lost invalidation" was broken' in text and "a fault in tiered" in text

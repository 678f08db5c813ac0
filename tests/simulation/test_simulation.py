import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tiered._core import lifetime

from .checker import check
from .mutations import MUTATIONS, mutated
from .plan import draw
from .report import explain
from .world import World, simulate

ROOT = Path(__file__).parents[2]
# Where a long search begins. If the engine changes these seeds' histories, it only takes longer.
LIKELY_SEEDS = {
    "deep-inputs": 4062,
    "doubt": 1326,
    "durable-values": 8019,
    "epoch-check": 6403,
    "filter-drafts": 1036,
    "input-cells": 179,
    "inputs": 151,
    "late-drops-spare": 918,
    "overflow-spares": 2766,
    "pending-bypass": 346,
    "set-fence": 547,
    "shard-mending": 2249,
}


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_every_history_keeps_the_promises(first):
    for seed in range(first, first + 100):
        if check(simulate(seed)):
            pytest.fail(explain(seed, simulate(seed, tracing=True)), pytrace=False)


def first_to_notice(name):
    """Searched for each time, since any change to the engine gives each seed another history."""
    mutation = MUTATIONS[name]
    for seed in range(LIKELY_SEEDS.get(name, 0), 30_000):
        if not mutation.suits(draw(random.Random(seed))):
            continue
        with mutated(name):
            violations = check(simulate(seed))
        if any(violation.rule in mutation.breaks.split() for violation in violations):
            return seed
    raise AssertionError(f"no history shows that the engine is without its {name}")


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_missing_mechanism_breaks_a_promise(name):
    assert check(simulate(first_to_notice(name))) == []


def command(*arguments, hash_seed="0"):
    return subprocess.run(
        [sys.executable, "-m", "tests.simulation", *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
    )


def test_a_seed_gives_the_same_history_in_any_process():
    seeds = range(500, 520)
    here = "".join(f"{explain(seed, simulate(seed, tracing=True))}\n" for seed in seeds)
    for hash_seed in "12":
        assert command("--replay", *map(str, seeds), hash_seed=hash_seed).stdout == here


def test_no_simulated_node_is_left_for_a_real_fork_to_find():
    with World(0, False).running() as world:
        assert world.members
        assert not {member.node for member in world.members} & {*lifetime.live_nodes()}


def test_tracing_does_not_change_the_history():
    def outline(history):
        return [(call.start, call.end, call.answers) for call in history.calls]

    for seed in range(10):
        assert outline(simulate(seed)) == outline(simulate(seed, tracing=True))


def test_a_failure_names_the_command_that_replays_it():
    seed = first_to_notice("lease-fence")
    sweep = command("--seeds", f"{seed}:{seed + 1}", "--without", "lease-fence")
    assert sweep.returncode == 1
    verdict, hint, _ = sweep.stdout.splitlines()
    replay = command(*hint.partition("tests.simulation")[2].split())
    assert replay.returncode == 1
    assert verdict.removeprefix(f"seed {seed}: ") in replay.stdout
    assert "redis logs" in replay.stdout

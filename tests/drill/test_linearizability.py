"""The checker of stored values, on made-up histories."""

import itertools
import random

import pytest

from tiered._tools.drill.linearizability import Call, violations


def call(kind, at, answer=True, value=None, took=0.5, **fields):
    return Call(kind, "key", at, at + took, value=value, answer=answer, **fields)


def store(at, value, **fields):
    return call("set", at, value=value, **fields)


def unknown(kind, at, value=None, **fields):
    return call(kind, at, False, value, known=False, **fields)


def fault(kind, at):
    return Call(kind, None, at, at + 0.5)


def wrong(*calls):
    """When the first call began that no order explains."""
    return [violation.call.began for violation in violations(calls, slack=0.01)]


ROLLBACK = [fault("snapshot", 2), fault("rollback", 5)]
# The history, and then what a last `get` may and may not answer.
STORIES = {
    "a set lasts": ([store(1, "a"), store(2, "b")], ["b"], ["a", None]),
    "overlapping sets land in any order": ([store(1, "a"), store(1.1, "b")], ["a", "b"], [None]),
    "a delete lasts": ([store(1, "a"), call("delete", 2)], [None], ["a"]),
    "a value expires": ([store(1, "a", ttl=5)], [None], ["a"]),
    "touch gives a new ttl": ([store(1, "a", ttl=5), call("touch", 2, ttl=60)], ["a"], [None]),
    "incr keeps the ttl": ([call("incr", 1, 1, ttl=5), call("incr", 2, 2, ttl=60)], [None], [2]),
    "an unknown set may do anything": (
        [store(1, "a"), unknown("set", 2, "b")],
        ["a", "b", None],
        [],
    ),
    "a late set spares a newer value": (
        [unknown("set", 1, "a"), store(2, "b")],
        ["b"],
        ["a", None],
    ),
    "a late set undoes no delete": (
        [unknown("set", 1, "a"), call("delete", 2, False)],
        [None],
        ["a"],
    ),
    "a late delete frees no lock": (
        [unknown("delete", 1), call("add", 2, value="b")],
        ["b"],
        [None],
    ),
    "a queued delete arrives": ([store(1, "a"), unknown("delete", 2, settled=9)], [None], ["a"]),
    "an unknown incr counts once at most": (
        [call("incr", 1, 1), unknown("incr", 2), unknown("incr", 3)],
        [1, 2, 3],
        [4, None],
    ),
    "a rollback loses increments": (
        [call("incr", 1, 1), call("incr", 3, 2), *ROLLBACK],
        [1],
        [2, None],
    ),
    "a rollback keeps what the snapshot had": ([store(1, "a"), *ROLLBACK], ["a"], [None]),
    "a forgotten set may become a delete": (
        [store(1, "a"), store(3, "b"), *ROLLBACK],
        ["a", None],
        ["b"],
    ),
    "a rollback undoes no delete": (
        [store(1, "a"), call("delete", 3, settled=9), *ROLLBACK],
        [None],
        ["a"],
    ),
    "a delete that is sent again spares a newer value": (
        [store(1, "a"), call("delete", 3, settled=9), *ROLLBACK, store(6, "b")],
        ["b"],
        [None],
    ),
    "a loss takes what came before it": ([store(1, "a"), fault("loss", 2)], ["a", None], []),
    "a loss spares what came after it": ([fault("loss", 1), store(2, "a")], ["a"], [None]),
}


@pytest.mark.parametrize("name", STORIES)
def test_what_a_key_may_hold_in_the_end(name):
    history, right, impossible = STORIES[name]
    for answer in [*right, *impossible]:
        assert wrong(*history, call("get", 20, answer)) == [20] * (answer in impossible), answer


@pytest.mark.parametrize(
    "calls",
    [
        [call("add", 1, value="a"), call("add", 1.1, value="b")],
        [call("incr", 1, 1), call("incr", 1.1, 1)],
        [store(0, "a"), call("delete", 1), call("delete", 1.1)],
        [call("add", 1.1, False, "a")],
        [call("touch", 1.1)],
    ],
)
def test_answers_must_be_true(calls):
    assert wrong(*calls) == [1.1]


def test_keys_are_judged_apart_and_the_finding_says_what_the_key_held():
    calls = [store(1, "a"), Call("get", "other", 2, 3), call("get", 4, None)]
    [violation] = violations(calls, slack=0)
    assert violation.what == "get answered None, while the key held 'a'"


def replays(order):
    """The simpler truth: whether one variable gives these answers in this order."""
    held = None
    for each in order:
        live = held is not None
        held, answer = {
            "get": (held, held),
            "set": (each.value, True),
            "add": (held, False) if live else (each.value, True),
            "incr": ((held or 0) + 1,) * 2,
            "touch": (held, live),
            "delete": (None, live),
        }[each.kind]
        if answer != each.answer:
            return False
    return not any(late.ended < early.began for early, late in itertools.combinations(order, 2))


def test_the_search_agrees_with_trying_every_order():
    chance, verdicts = random.Random(1), []
    answers = {"get": [None, 1, 2], "set": [True], "incr": [1, 2]}
    for _ in range(600):
        kinds = chance.choices(["get", "set", "add", "incr", "touch", "delete"], k=5)
        calls = [
            call(
                kind,
                chance.random(),
                chance.choice(answers.get(kind, [True, False])),
                chance.choice([1, 2]),
                took=chance.random(),
            )
            for kind in kinds
        ]
        verdicts.append(any(map(replays, itertools.permutations(calls))))
        assert verdicts[-1] == (not wrong(*calls)), calls
    assert 100 < sum(verdicts) < 500

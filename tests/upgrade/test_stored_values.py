"""Sessions, locks and counters, while the last release and today's code both write them."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tiered._tools.drill.linearizability import Call, violations

SESSION = "django.contrib.sessions.cache" + "k" * 32


def expected(call, held, value):
    """What one variable would hold afterwards, and what it would answer."""
    live = held is not None
    return {
        "get(KEY)": (held, held),
        "set(KEY, VALUE)": (value, True),
        "add(KEY, VALUE)": (held, False) if live else (value, True),
        "incr(KEY)": ((held or 0) + 1,) * 2,
        "incr(KEY, -VALUE)": ((held or 0) - value,) * 2,
        "touch(KEY, '1h')": (held, live),
        "delete(KEY)": (None, live),
    }[call]


@pytest.mark.parametrize("seed", range(2))
def test_calls_of_both_releases_act_on_one_value(seed, both, server):
    chance, held, story = random.Random(seed), None, []
    calls = ["set(KEY, VALUE)", "add(KEY, VALUE)", "touch(KEY, '1h')", "delete(KEY)", "get(KEY)"]
    calls += ["incr(KEY)", "incr(KEY)", "incr(KEY, -VALUE)"]
    for node in both:
        node.start(server.url)
    for value in chance.choices([5, 1000, 10**15], k=250):
        index, call = chance.randrange(2), chance.choice(calls)
        text = "items." + call.replace("KEY", "7").replace("VALUE", str(value))
        story.append(f"node {index}: {text}")
        held, answer = expected(call, held, value)
        assert both[index](text) == answer, story[-8:]
        if chance.random() < 0.5:
            for node in both:
                assert node("cache.catch_up() and items.get(7)") == held, story[-8:]
        else:
            assert all(node("cache.catch_up()") for node in both)


def test_racing_releases_share_a_count_and_never_a_lock(old, new, server):
    def race(node):
        return node("[(items.incr('count'), items.add(('lock', n), 1)) for n in range(300)]")

    with ThreadPoolExecutor() as pool:
        one, other = pool.map(race, [old.start(server.url), new.start(server.url)])
    assert sorted(count for count, _ in one + other) == list(range(1, 601))
    assert {a + b for (_, a), (_, b) in zip(one, other, strict=True)} == {1}


def test_racing_releases_save_read_and_end_the_same_sessions(old, new, server, tmp_path):
    site = {"program": "django_site", "database": str(tmp_path / "db"), "with_backend": True}
    for node in old, new:
        node.start(server.url, **site)("backend.set('done', 0)")

    def race(number, node):
        calls = node(f"use_sessions('node {number}', 200)")
        return [Call(*call, number, value, answer=answer) for *call, value, answer in calls]

    with ThreadPoolExecutor() as pool:
        one, other = pool.map(race, (0, 1), (old, new))
    # A slow save gives way to the old release's write, which may be a delete, and answers False.
    for call in other:
        call.known = call.kind != "set" or call.answer
    assert any(call.kind == "set" and call.known for call in other)
    assert [each.what for each in violations(one + other, slack=0.01)] == []
    assert {call.kind for call in one + other} == {"get", "add", "set", "delete"}


def test_they_carry_over_to_the_other_releases_backend(both, server, tmp_path):
    first, second = both
    site = {"program": "django_site", "database": str(tmp_path / "db"), "with_backend": True}
    counts = "[backend.incr('n') for _ in range(3)]"
    first.start(server.url, **site)(f"backend.set({SESSION!r}, {{'user': 7}})")
    assert first(f"backend.add('lock', 'a'), backend.add('n', 0), {counts}")[2] == [1, 2, 3]
    first("stop()")
    second.start(server.url, **site)
    assert second(f"backend.get({SESSION!r}), backend.add('lock', 'b')") == ({"user": 7}, False)
    assert second(counts) == [4, 5, 6]
    assert second("backend.delete('lock'), backend.add('lock', 'b')") == (True, True)

"""For generated values, the miss and every hit equal the plain call, whatever callers do to theirs.

A *shape* makes like values, so that lists of them are tables, with an odd cell now and then.
"""

import os
import random
import uuid
from collections import OrderedDict, deque
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from value_samples import (
    MODELS,
    PARIS,
    STANDARD,
    Anything,
    Line,
    Order,
    Point,
    Route,
    Slotted,
    Text,
    spelled,
    vandalise,
)

SEEDS = range(int(os.environ.get("TIERED_TEST_SEEDS", "120")))
# deepcopy drops an address's scope in early releases of Python 3.11.
SAMPLES = [each for each in STANDARD + MODELS if not getattr(each, "scope_id", None)]


def frame(chance):
    rows = chance.choice([3, 9000])
    columns = {
        "n": np.arange(rows),
        "kind": pd.Categorical.from_codes(np.arange(rows) % 2, pd.Index([10, 20])),
        "some": pd.array([1, None, 3] * (rows // 3), "Int64"),
        "name": [f"row {number}" for number in range(rows)],
        "tags": [[number] for number in range(3)] * (rows // 3),
    }
    names = chance.sample(sorted(columns), 2)
    table = pd.DataFrame({place: columns[name] for place, name in enumerate(names)})
    table.columns = np.array([5, 7])
    table.index = chance.choice(
        [
            table.index,
            pd.Index(np.arange(rows) * 2.0),
            pd.date_range("2024", periods=rows, freq="h"),
            pd.CategoricalIndex(columns["kind"]),
            pd.MultiIndex.from_arrays([columns["n"], columns["n"] % 2]),
        ]
    )
    return chance.choice([table, table, table[5], table.index])


def array(chance):
    dtype = chance.choice(["f8", ">i2", "M8[s]", [("id", "i4"), ("at", [("x", "f4")])]])
    cells = np.arange(chance.choice([6, 40_000])).astype(dtype).reshape(2, -1)
    return chance.choice([cells, cells.T, cells[:, ::2], cells.dtype])


COMMON = [
    lambda chance: chance.randrange(-9, 10**6),
    lambda chance: chance.random(),
    lambda chance: chance.choice(["a", "text", "naïve 文字"]) * chance.randrange(4),
    lambda chance: chance.choice([None, True, "a", b"b", 7]),
    lambda chance: Decimal(chance.randrange(999)) / 4,
    lambda chance: datetime(2024, 1, 1, tzinfo=UTC) + timedelta(chance.randrange(9)),
    lambda chance: datetime(2024, 1, 1, tzinfo=chance.choice([None, UTC, PARIS])),
    lambda chance: deepcopy(chance.choice(SAMPLES)),
    lambda chance: {1, chance.randrange(9)},
]
ODD = [2**70, "\ud800", (1,), [], {"a": [1]}, {2: 3}, None, bytearray(b"a")]
ONLY_PICKLED = [lambda chance: Route([chance.random()]), lambda chance: Text("a")]


def shape(chance, depth, room, leaves):
    """`room` is how many times the values may yet be multiplied."""
    if not depth or chance.random() < 0.15:
        make = chance.choice(leaves)
    else:
        length = chance.choice([each for each in (0, 2, 30, 30, 70) if each <= room])
        inner = shape(chance, depth - 1, room // max(length, 1), leaves)
        a, b = (shape(chance, depth - 1, room // 2, leaves) for _ in "ab")
        make = chance.choice(
            [
                lambda c: [inner(c) for _ in range(length)],
                lambda c: [inner(c) for _ in range(length)],
                lambda c: [inner(c) for _ in range(c.randrange(length + 1))],
                lambda c: deque(inner(c) for _ in range(length)),
                lambda c: {f"k{n}": inner(c) for n in range(length)},
                lambda c: {(n,) if length == 30 else n: inner(c) for n in range(length)},
                lambda c: {"a": a(c), "b": b(c)},
                lambda c: dict(c.sample([("a", a(c)), ("b", b(c))], 2)),
                lambda c: {c.choice("abc"): a(c), "c": b(c)},
                lambda c: OrderedDict(a=a(c)),
                lambda c: (a(c), b(c)),
                lambda c: [a(c), b(c)],
                lambda c: Point(a(c), b(c)),
                lambda c: Line("a", ["b"], a(c)),
                lambda c: Slotted(a(c)),
                lambda c: Order(id=1, extra=a(c)),
            ]
        )
    rate = chance.choice([0, 0, 0, 0.03])
    return lambda c: deepcopy(c.choice(ODD)) if c.random() < rate else make(c)


def load(seed):
    chance = random.Random(seed)
    leaves = COMMON + ONLY_PICKLED * (seed % 4 == 0)
    if seed % 3 == 0:
        return [chance.choice([array, frame])(chance), chance.choice(leaves)(chance)]
    make = shape(chance, 3, 60, leaves)
    return [make(chance) for _ in range(chance.choice([1, 30]))]


@pytest.mark.parametrize("secret", [None, "secret"])
def test_every_tier_gives_the_plain_calls_value(lasting_server, node, secret):
    settings = {"prefix": uuid.uuid4().hex, "redis_timeout": 10, "coherence_window": 30}
    caches = [node(lasting_server.url, secret=secret, **settings) for _ in range(2)]
    assert all(cache.catch_up() for cache in caches)
    here, there = (each.namespace("values", type=Anything, local_bytes="1GiB") for each in caches)
    for seed in SEEDS[:: 1 if secret else 4]:
        expected, sources = spelled(load(seed)), []
        for namespace in here, here, here, there, there, there:
            found = namespace.lookup(seed, load)
            assert spelled(found.value) == expected, (seed, sources, found.source)
            vandalise(found.value)
            sources.append(found.source)
        elsewhere = "redis" if secret or not needs_pickle(expected) else "origin"
        assert sources == ["origin", "local", "local", elsewhere, "local", "local"], seed


def needs_pickle(spelling):
    return ".Route'>" in repr(spelling) or ".Text'>" in repr(spelling)

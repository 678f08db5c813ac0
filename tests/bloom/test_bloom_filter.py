import copy
import enum
import os
import pickle
import random
import threading
from datetime import date
from uuid import UUID

import pytest
import xxhash

from tiered._base.errors import ConfigError
from tiered._bloom import extension
from tiered._bloom.filter import BATCH, BloomFilter


class Colour(enum.Enum):
    RED = 1


class Size(enum.StrEnum):
    BIG = "big,(very)"


class Level(enum.IntEnum):
    HIGH = 9


class Text(str):
    def __str__(self):
        return "something else"


DISTINCT = [
    *("", "a", "é", "\ud800", "a\0b", "x" * 100_000, b"\xff\xfe", "None", "<None>", "(a,b)"),
    *(0, 1, -1, 2**63 - 1, -(2**63), 2**63, 10**300, 10**5000),
    *(None, True, False, Colour.RED, UUID(int=1), date(2020, 1, 2)),
    *((), ("a", "b"), ("a:b", "c"), ("a", "b:c")),
]


def holding(*keys, error_rate=1e-9):
    bloom = BloomFilter(100, error_rate)
    bloom.update(keys)
    return bloom


def test_each_key_is_found_and_no_other():
    for index, key in enumerate(DISTINCT):
        bloom = BloomFilter(100, 1e-9)
        bloom.add(key)
        expected = [other == index for other in range(len(DISTINCT))]
        assert [other in bloom for other in DISTINCT] == expected
        assert bloom.contains_many(DISTINCT) == expected
        assert holding(key).to_bytes() == bloom.to_bytes()


@pytest.mark.parametrize(
    "spellings",
    [
        (7, "7", b"7", bytearray(b"7"), memoryview(b"7"), Text("7")),
        ("é", "é".encode(), Text("é")),
        (Size.BIG, "big,(very)"),
        (Level.HIGH, 9),
        (UUID(int=5), str(UUID(int=5))),
        (date(2020, 1, 2), "2020-01-02"),
        ((1, "a"), ("1", "a")),
        *((number, str(number)) for number in (0, -10, 2**63 - 1, -(2**63), 2**63, 10**300)),
    ],
)
def test_what_names_one_cache_entry_is_one_key(spellings):
    assert len({holding(key).to_bytes() for key in spellings}) == 1


@pytest.mark.parametrize("count", [0, 1, 15, 17, 64, 65, BATCH - 1, BATCH, 2 * BATCH + 1])
def test_bulk_calls_stream_any_number_of_keys(count):
    bloom = BloomFilter(count + 1, 1e-9)
    bloom.update(key for key in range(count))
    assert bloom.contains_many(iter(range(count + 2))) == [True] * count + [False] * 2


@pytest.mark.parametrize("error_rate", [0.1, 0.01, 0.001, 1e-4, 1e-5, 1e-6])
def test_the_measured_error_rate_at_capacity_keeps_the_promise(error_rate):
    capacity, questions = 200_000, max(1_000_000, round(20 / error_rate))
    bloom = BloomFilter(capacity, error_rate)
    bloom.update(range(capacity))
    starts = range(capacity, capacity + questions, 500_000)
    errors = sum(bloom.contains_many(range(start, start + 500_000)).count(True) for start in starts)
    assert errors <= questions * error_rate
    # Nor is the promise bought with memory.
    assert error_rate / 3 < bloom.estimated_error_rate < error_rate


@pytest.mark.parametrize("capacity", [1, 30, 1000])
def test_small_filters_keep_it_too(capacity):
    for trial in range(10):
        bloom = BloomFilter(capacity, 0.01)
        bloom.update(f"{trial}:{key}" for key in range(capacity))
        assert sum(bloom.contains_many(range(30_000))) <= 300


def test_the_estimates_follow_the_bits():
    bloom = BloomFilter(10_000, 0.01)
    assert bloom.fill == bloom.estimated_error_rate == 0
    bloom.update(range(30_000))
    measured = sum(bloom.contains_many(range(30_000, 130_000))) / 100_000
    assert bloom.estimated_error_rate == pytest.approx(measured, rel=0.03)
    ones = int.from_bytes(bloom.to_bytes()[32:-8]).bit_count()
    assert bloom.fill == pytest.approx(ones / bloom.nbytes / 8)


@pytest.mark.parametrize("error_rate", [0.01, 1e-6])
def test_the_plain_and_vector_paths_agree(error_rate):
    best, plain = BloomFilter(5000, error_rate), BloomFilter(5000, error_rate)
    plain._c.vector = False
    for bloom in best, plain:
        bloom.update(range(20_000))
        bloom.add("one")
    assert best.to_bytes() == plain.to_bytes()
    asked = range(19_000, 60_000)
    answers = best.contains_many(asked)
    assert 1000 < sum(answers) < len(asked)
    assert answers == plain.contains_many(asked)
    assert answers == [key in plain for key in asked] == [key in best for key in asked]


def test_hashing_through_python_gives_the_same_bits():
    direct = holding(*DISTINCT).to_bytes()
    calls = []

    def intdigest(data):
        calls.append(data)
        return xxhash.xxh3_64_intdigest(data)

    extension.keyed.configure(extension.key_bytes, intdigest, 0)
    try:
        assert holding(*DISTINCT).to_bytes() == direct
    finally:
        extension.configure()
    assert len(calls) == len(DISTINCT)


def test_concurrent_adds_lose_no_bit():
    # Two threads spend their time in C on one block: one stores the same bits again and again,
    # which without the lock wipes out what the other has just set.
    lib, ffi = extension.lib, extension.ffi
    same = ffi.new("uint64_t[]", 100_000)
    filters = [BloomFilter(1, 0.5) for _ in range(150)]
    entered = threading.Semaphore(0)
    added = threading.Semaphore(0)

    def hammer():
        for bloom in filters:
            entered.release()
            lib.bloom_add_many(bloom._c, same, len(same))
            added.acquire()

    thread = threading.Thread(target=hammer)
    thread.start()
    for bloom in filters:
        entered.acquire()
        for key in range(20):
            bloom.add(key)
        added.release()
    thread.join()
    assert all(all(bloom.contains_many(range(20))) for bloom in filters)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_inherit_a_held_lock():
    bloom = BloomFilter(10)
    bloom._c.writer = 1  # As a thread in the middle of an add leaves it.
    if (child := os.fork()) == 0:
        bloom.add("a")
        os._exit(0 if "a" in bloom else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_keys_before_an_error_are_kept():
    def source():
        yield from range(100)
        raise OSError("gone")

    bloom = BloomFilter(1000)
    with pytest.raises(OSError, match="gone"):
        bloom.update(source())
    with pytest.raises(TypeError, match="not float"):
        bloom.update(["a", 1.5])
    assert all(bloom.contains_many(["a", *range(100)]))


def test_what_is_not_a_key_is_refused():
    bloom = BloomFilter(10)
    for call in bloom.add, bloom.__contains__, lambda key: bloom.contains_many([key]):
        with pytest.raises(TypeError, match="not list"):
            call([1])
    for call in bloom.update, bloom.contains_many:
        with pytest.raises(TypeError, match="not one str"):
            call("abc")


@pytest.mark.parametrize(
    ("capacity", "error_rate", "message"),
    [
        *((capacity, 0.01, "capacity must be") for capacity in (0, -1, 2**64, 1.5, "9", True)),
        *((9, rate, "error_rate must be") for rate in (0, 1, -0.1, 1e-30, float("nan"), "1%")),
        (10**10, 1e-6, "limit of 16 GiB"),
    ],
)
def test_absurd_sizes_are_refused(capacity, error_rate, message):
    with pytest.raises(ConfigError, match=message):
        BloomFilter(capacity, error_rate)


def test_a_half_made_filter_raises_instead_of_crashing():
    with pytest.raises(RuntimeError, match="has not run"):
        BloomFilter.__new__(BloomFilter).add(1)
    with pytest.raises(RuntimeError, match="already run"):
        BloomFilter(1).__init__(2)


def test_copies_are_equal_and_independent():
    bloom = holding(*random.Random(1).sample(range(1000), 50))
    for twin in copy.copy(bloom), copy.deepcopy(bloom), pickle.loads(pickle.dumps(bloom)):
        assert twin.to_bytes() == bloom.to_bytes()
        assert repr(twin) == "BloomFilter(capacity=100, error_rate=1e-09)"
        twin.add("new")
        assert "new" not in bloom

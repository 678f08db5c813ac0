"""Limits for writers, and payloads that no writer would make."""

import random
import struct
import subprocess
import sys
import tracemalloc
import zlib
from collections import OrderedDict, defaultdict
from contextlib import suppress

import pytest
from msgspec.msgpack import Ext, encode
from value_samples import (
    MODELS,
    STANDARD,
    Anything,
    Line,
    Order,
    Slotted,
    coder_for,
    hit,
    opens,
)

from tiered._base.errors import EncodeError
from tiered._values.codecs import SignedPickle
from tiered._values.coder import Unreadable
from tiered._values.exact import copying, inspection, standard
from tiered._values.limits import MAX_BYTES, MAX_DEPTH

CODES = {kind.cls.__name__: code for code, kind in enumerate(standard.KINDS)}


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def forged(data, plan=copying.SHARE, compressed=False, body=None):
    recipe = encode(plan)
    header = bytes([1, 12 + len(recipe), 0, compressed]) + bytes(8) + recipe
    return header + (body or bytes(4) + data)


def extension(name, parts):
    return encode(Ext(CODES[name], encode(parts)))


def test_forged_payloads_are_well_formed():
    assert coder_for().unpack(forged(extension("tuple", [1])))[0] == (1,)
    body = zlib.compress(bytes(4) + encode("text"))
    assert coder_for().unpack(forged(None, compressed=True, body=body))[0] == "text"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda item: [item],
        lambda item: (item,),
        lambda item: {(): item},
        lambda item: OrderedDict({1: item}),
        Slotted,
        lambda item: Order(id=1, lines=[], colour=1, extra=item),
    ],
)
def test_nesting_limit(wrap):
    coder = coder_for(Anything)
    depth = MAX_DEPTH - 1  # some of these have an empty member one level down
    payload, held, thaw, _ = coder.pack(nested(depth, wrap))
    assert coder.unpack(payload)[0] == hit(held, thaw) == nested(depth, wrap)
    for depth in MAX_DEPTH + 1, 2000:
        with pytest.raises(EncodeError, match="100 levels"):
            coder.pack(nested(depth, wrap))


def test_a_cycle_is_refused():
    line = Line("a", [])
    line.note = {"back": [line]}
    with pytest.raises(EncodeError, match=r"value\.note\['back'\]\[0\] contains itself"):
        coder_for(Line).pack(line)
    with pytest.raises(EncodeError, match="100 levels"):
        coder_for(Line, "json").pack(line)


@pytest.mark.parametrize("codec", [None, "json"])
def test_a_blow_up_of_shared_parts_is_refused(codec):
    coder = coder_for(None, codec)
    for value in (
        nested(60, lambda item: [item, item]),
        nested(60, lambda item: (item, item)),
        nested(45, lambda item: defaultdict(list, a=item, b=item)),
        nested(5, lambda item: [item] * 1000),
        ["x" * 1_000_000] * 10_000,
        [{"text": "x" * 1_000_000}] * 10_000,
    ):
        with pytest.raises(EncodeError, match="value is too large"):
            coder.pack(value)


def test_pickle_keeps_shared_parts_shared_and_does_not_unfold_them():
    coder = coder_for(None, SignedPickle("secret"))
    back = coder.unpack(coder.pack(nested(60, lambda item: (item, item)))[0])[0]
    assert id(back[0]) == id(back[1])


def test_shared_parts_below_the_limit_come_back_as_separate_copies():
    part = list(range(1000))
    coder = coder_for()
    back = coder.unpack(coder.pack([part, part])[0])[0]
    back[0].clear()
    assert back == [[], part]


def test_size_limit():
    coder = coder_for(shared=False)
    assert len(coder.pack(bytes(MAX_BYTES - 16))[1]) == MAX_BYTES - 16
    for coder in coder_for(), coder_for(None, "json"):
        with pytest.raises(EncodeError, match="64 MiB"):
            coder.pack("x" * MAX_BYTES)


@pytest.mark.parametrize("codec", [None, "json", SignedPickle("secret")])
def test_large_values_are_compressed_where_it_pays(codec):
    coder = coder_for(None, codec, compress=True)
    value = [{"name": f"product {number}", "in_stock": True} for number in range(5000)]
    payload = coder.pack(value)[0]
    assert len(payload) < 30_000
    assert coder.unpack(payload)[0] == value
    noise = random.Random(0).randbytes(50_000).hex()
    assert noise.encode() in coder.pack(noise)[0]


def test_the_inspection_passes_every_honest_body():
    for value in [*STANDARD, *MODELS, "x" * 70_000, list(range(70_000)), nested(99, Slotted)]:
        payload = coder_for(Anything).pack([value, b"\xdd" * 300])[0]
        body = payload[payload[1] :]
        data = (zlib.decompress(body) if payload[3] else body)[4:]
        assert inspection._scan(data, len(data))
        with pytest.raises(IndexError):
            inspection._scan(b"\x92" + data, len(data) + 2)  # it had reached the very end


@pytest.mark.parametrize(
    "item", [{}, [], {"a": None}, -6, 1000, 1.5, "ab", b"ab", (), [[[]]]], ids=repr
)
def test_the_inspection_counts_the_items(monkeypatch, item):
    payload = coder_for().pack([item] * 1000)[0]
    padded = forged(b"\x92" + encode(bytes(5000)) + payload[payload[1] + 4 :])
    assert coder_for().unpack(padded)[0][1] == [item] * 1000
    monkeypatch.setattr(inspection, "MAX_ITEMS", 1000)
    with pytest.raises(Unreadable):
        coder_for().unpack(padded)


def test_another_format_version_is_unreadable():
    with pytest.raises(Unreadable, match="version"):
        coder_for().unpack(b"\x02" + coder_for().pack(1)[0][1:])


@pytest.mark.parametrize("codec", [None, "json", SignedPickle("secret")])
def test_arbitrary_and_mutated_bytes_raise_only_unreadable(codec):
    chance = random.Random(1)
    coder = coder_for(None if codec == "json" else Anything, codec, compress=True)
    payloads = [chance.randbytes(length) for length in range(40)]
    for value in [*STANDARD, *MODELS, ["text"] * 10_000]:
        with suppress(EncodeError):
            payloads += coder.pack(value)[0], coder.pack({"a": [value], "b": 1})[0]
    unreadable = 0
    for _ in range(8000):
        payload = bytearray(chance.choice(payloads))
        for _ in range(chance.randint(1, 2)):
            at = chance.randint(0, len(payload))
            payload[at : at + chance.choice([0, 1, 1, 1, 99])] = chance.choice(
                [b"", chance.randbytes(1), chance.randbytes(1), chance.choice(payloads)[-9:]]
            )
        unreadable += not opens(coder, bytes(payload))
    assert unreadable > 4000


def bomb():
    stream = zlib.compressobj(1)
    start = stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH)
    return start + (stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH)) * 2000


HUGE_RANGE = Ext(CODES["range"], encode([0, 10**18, 1]))
SAME_HASH = [Ext(CODES["int"], encode((n * (2**61 - 1)).to_bytes(16))) for n in range(1000)]
HOSTILE = {
    "an array that claims 4 billion items": forged(b"\xdd\xff\xff\xff\xff\0"),
    "nested arrays that each claim many": forged(b"\xdc\x7f\xff" * 500 + bytes(40_000)),
    "the same as a key": forged(b"\x81" + b"\xdc\x7f\xff" * 500 + bytes(40_000)),
    "deep nesting": forged(b"\x91" * 100_000 + b"\0"),
    "a huge bytearray": forged(extension("bytearray", 10**10)),
    **{
        f"a {name} of a huge range": forged(extension(name, parts))
        for name in CODES.keys() - {"UnsetType"}
        for parts in [HUGE_RANGE]
    },
    **{
        f"a {name} with a huge range": forged(extension(name, [HUGE_RANGE, HUGE_RANGE]))
        for name in ("dict", "deque", "defaultdict", "array")
    },
    "a plan that iterates a range": forged(encode(HUGE_RANGE), (copying.EACH_ITEM, 2)),
    "a plan that lists a range": forged(encode(HUGE_RANGE), (copying.KIND, CODES["tuple"], 2)),
    "a huge fraction": forged(extension("Fraction", ["1e999999999"])),
    "colliding keys": forged(extension("set", SAME_HASH)),
    "a zone outside the database": forged(extension("ZoneInfo", "../../etc/passwd")),
    "a size beyond the limit": forged(None, body=b"\xff\xff\xff\xff\x01"),
}


@pytest.mark.parametrize("name", sorted(HOSTILE))
def test_a_hostile_payload_is_refused_in_little_memory(name):
    coder = coder_for()
    tracemalloc.start()
    try:
        with pytest.raises(Unreadable):
            coder.unpack(HOSTILE[name])
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_a_small_payload_cannot_unfold_past_the_limits():
    count = 40_000_000  # empty dicts: 3 GB, if built
    dicts = zlib.compress(bytes(4) + b"\xdd" + struct.pack(">I", count) + b"\x80" * count, 1)
    for body in bomb(), dicts:
        tracemalloc.start()
        try:
            with pytest.raises(Unreadable):
                coder_for().unpack(forged(None, compressed=True, body=body))
            assert tracemalloc.get_traced_memory()[1] < 3 * MAX_BYTES
        finally:
            tracemalloc.stop()


def test_deep_nesting_does_not_crash_a_program_that_raised_its_recursion_limit():
    script = """
import sys
from tiered._values.coder import Coder, Unreadable
sys.setrecursionlimit(10**8)
for codec, deep in (None, bytes(4) + b"\\x91" * 900_000), ("json", b"[" * 900_000):
    coder = Coder(None, codec, copy=True, shared=True)
    payload = coder.pack(1)[0]
    try:
        coder.unpack(payload[: payload[1]] + deep)
    except Unreadable:
        print("unreadable")
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"unreadable"] * 2


def test_too_many_containers_are_refused_before_any_is_visited(monkeypatch):
    monkeypatch.delattr("tiered._values.exact.columns.ColumnWalk._rows")
    with pytest.raises(EncodeError, match="too large"):
        coder_for().pack([(1, 2)] * 7_000_000)

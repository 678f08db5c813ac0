"""A time limit reaches its task wherever it falls, and a real failure stays a refusal or a miss."""

import ctypes
import functools
import itertools
import pickle
import signal
import sys
import threading
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from value_samples import Anything, Line, Order, Route, coder_for

import tiered
from tiered import Cache, EncodeError, SignedPickle
from tiered._keys.exact import Exact
from tiered._values.coder import Unreadable
from tiered.contrib._backends.sealing import thaw

SOURCE = str(Path(tiered.__file__).parent)


class TimeLimit(Exception):
    """As Celery's and RQ's are."""


def interrupted_at(step, call):
    """Whether `call` had that many lines of ours to run. If so, it must have raised."""
    lines = itertools.count()
    limit = TimeLimit("too long")

    def handler(frame, event, argument):
        ours = frame.f_code.co_filename.startswith(SOURCE)
        if ours and event == "line" and next(lines) == step:
            raise limit
        return handler if ours else None

    before = sys.gettrace()
    sys.settrace(handler)
    try:
        call()
    except TimeLimit as caught:
        assert caught is limit
        return True
    finally:
        sys.settrace(before)
    assert next(lines) <= step, f"swallowed at step {step}"
    return False


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        ([Order(id=1, lines=[Line("a", [])]), np.ones(2)], {"type": Anything}),
        ([{"id": number, "price": Decimal(1)} for number in range(24)], {}),
        ([(1,), Route([1])], {"secrets": (b"secret",)}),
        (Route([1]), {"codec": SignedPickle("secret")}),
        (Line("a", []), {"type": Line, "codec": "json"}),
    ],
    ids=["exact", "columns", "pickled", "codec", "json"],
)
def test_at_every_line_of_encoding_decoding_and_copying(value, settings):
    coder = coder_for(**settings)

    def round_trip():
        _, held, copy, _ = coder.unpack(coder.pack(value)[0])
        copy(held)

    round_trip()
    steps = itertools.takewhile(lambda step: interrupted_at(step, round_trip), itertools.count())
    assert len(list(steps)) > 50


def test_at_every_line_of_spelling_a_key():
    def spell():
        Exact([Line("a", []), {"token": np.ones(2)}])

    spell()
    assert sum(interrupted_at(step, spell) for step in range(400)) > 50


def plain(number, frame):
    raise TimeLimit


def absl_style(number, frame):
    del number, frame
    raise ValueError("too long")


def once(*given):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise TimeoutError


def with_class(cls, number, frame):
    raise cls


class Slow:
    """The time limit falls while pickle, or the codec, is at this object."""

    def __init__(self, moment):
        self.moment = moment

    def __getstate__(self):
        self.pass_time("dump")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.pass_time("load")

    def pass_time(self, moment):
        if moment == self.moment:
            signal.raise_signal(signal.SIGUSR1)
        elif self.moment == "wrapped":
            try:
                signal.raise_signal(signal.SIGUSR1)
            except Exception as error:
                raise pickle.PicklingError from error
        elif self.moment == "injected":
            thread, error = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeLimit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
            list(map(lambda _: None, range(9)))  # noqa: C417


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    ("handler", "moment", "raised"),
    [
        (plain, "dump", TimeLimit),
        (plain, "load", TimeLimit),
        (plain, "wrapped", TimeLimit),
        (plain, "injected", TimeLimit),
        (absl_style, "dump", ValueError),
        (once, "dump", TimeoutError),
        (functools.partial(with_class, KeyError), "load", KeyError),
    ],
)
def test_however_it_is_raised(on_signal, handler, moment, raised):
    on_signal(handler)
    with Cache("memory://") as cache, pytest.raises(raised):
        cache.namespace("slow").get_or_load(1, lambda key: Slow(moment))


def test_in_a_backends_read(on_signal):
    on_signal(plain)
    with pytest.raises(TimeLimit):
        thaw(pickle.dumps(Slow("load")), None)


class Unpicklable:
    def __reduce__(self):
        raise TimeLimit


def test_a_failure_is_no_interrupt_even_while_one_is_handled(on_signal):
    def fail():
        with pytest.raises(EncodeError, match=r"pickle raised .*TimeLimit"):
            coder_for().pack(Unpicklable())
        with pytest.raises(Unreadable):
            coder_for().unpack(coder_for().pack("text")[0][:-1])

    def handler(number, frame):
        fail()
        raise TimeLimit

    on_signal(handler)
    with pytest.raises(TimeLimit) as caught:
        signal.raise_signal(signal.SIGUSR1)
    assert caught.value.__context__ is None
    try:
        signal.raise_signal(signal.SIGUSR1)
    except TimeLimit:
        fail()

"""JSON, SignedPickle and the user's own codec."""

import dataclasses
import json
import pickle
from copy import deepcopy
from datetime import UTC, datetime
from decimal import Decimal

import pydantic
import pytest
from value_samples import (
    MODELS,
    PARIS,
    STANDARD,
    Anything,
    Colour,
    Event,
    Line,
    Order,
    check_round_trip,
    coder_for,
    hit,
)

from tiered._base.errors import ConfigError, EncodeError
from tiered._values.codecs import SignedPickle
from tiered._values.coder import Unreadable

SIGNED = SignedPickle("secret")
UNPICKLED = []


class Json:
    def encode(self, value):
        return json.dumps(value).encode()

    def decode(self, data):
        return json.loads(data)


class Ordinary:
    def __init__(self, items):
        self.items = items


class Tripwire:
    def __init__(self):
        self.state = 1

    def __setstate__(self, state):
        UNPICKLED.append(state)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (None, {"a": [1, 2.0, None, "é"]}),
        (float, 1),
        (Line, {"lie": 1}),
        (list[Line] | None, [Line("a", ["b"])]),
        (Event, Event(event_id=1)),
        (Order, Order(id=1, lines=[Line("a", [])], colour=Colour.RED)),
        (dict[int, tuple[Decimal, datetime]], {1: (Decimal("1.0"), datetime.now(UTC))}),
    ],
)
def test_json(hint, value):
    check_round_trip(value, hint, "json")


def test_json_is_readable_text():
    assert coder_for(None, "json").pack({"a": 1})[0].endswith(b'{"a":1}')


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (None, {"pair": (1, 2)}, r"value\['pair'\] is of type tuple but would come back as list"),
        (None, {1: 2}, r"value\[a key\]"),
        (None, [float("nan")], r"value\[0\]"),
        (Line, Line("a", [], Decimal(1)), r"value\.note"),
        (datetime, datetime.now(PARIS), "would come back changed"),
    ],
)
def test_json_refuses_what_it_would_change(hint, value, message):
    with pytest.raises(EncodeError, match=message):
        coder_for(hint, "json").pack(value)


def test_json_refuses_secrets_and_excluded_fields():
    class Account(pydantic.BaseModel):
        token: pydantic.SecretStr | None = None
        password: str = pydantic.Field("", exclude=True)

    for value in Account(token="hunter2"), Account(password="hunter2"):
        with pytest.raises(EncodeError) as caught:
            coder_for(Account, "json").pack(value)
        assert "hunter2" not in str(caught.value)


def test_json_that_needs_its_type_is_a_miss_without_it():
    payload = coder_for(tuple[int, int], "json").pack((1, 2))[0]
    with pytest.raises(Unreadable):
        coder_for(None, "json").unpack(payload)


def test_json_refuses_a_type_that_it_cannot_read():
    with pytest.raises(ConfigError, match="json"):
        coder_for(Line | Event, "json")


@pytest.mark.parametrize("codec", ["json", SIGNED, Json()])
def test_every_codec_gives_the_same_value_or_refuses(codec):
    refused = 0
    for value in STANDARD + MODELS:
        try:
            check_round_trip(deepcopy(value), None if codec == "json" else Anything, codec)
        except EncodeError:
            refused += 1
    assert refused == 0 if codec is SIGNED else 0 < refused < len(STANDARD + MODELS)


def test_signed_pickle_takes_any_object_and_isolates_it():
    value = Ordinary([float("nan")])
    value.items.append(value)
    coder = coder_for(Ordinary, SIGNED)
    _, held, thaw, _ = coder.unpack(coder.pack(value)[0])
    hit(held, thaw).items.clear()
    back = hit(held, thaw)
    assert back.items[1] is back


def test_nothing_is_unpickled_before_the_signature_is_checked():
    payload = coder_for(None, SIGNED).pack(Tripwire())[0]
    data = pickle.dumps(Tripwire(), 5)
    assert payload.endswith(data)
    start = len(payload) - len(data) - 32
    UNPICKLED.clear()
    for coder, planted in [
        (coder_for(None, SignedPickle("another")), payload),
        (coder_for(None, SIGNED), payload[:start] + bytes(32) + data),
        (coder_for(None, SIGNED), payload[:start] + data),
        (coder_for(None, SIGNED), payload + b"."),
        (coder_for(), payload),
    ]:
        with pytest.raises(Unreadable):
            coder.unpack(planted)
    assert not UNPICKLED
    coder_for(None, SignedPickle(b"secret")).unpack(payload)
    assert UNPICKLED


def test_the_secret_is_required_and_never_shown():
    assert "hunter2" not in repr(SignedPickle("hunter2"))
    assert SignedPickle("a") == SignedPickle(b"a") != SignedPickle("b")
    for secret in "", b"", " ", None:
        with pytest.raises(ConfigError, match="needs a secret"):
            SignedPickle(secret)


def test_pickled_models_of_another_release_miss():
    payload = coder_for(Line, SIGNED).pack(Line("a", []))[0]
    with pytest.raises(Unreadable):
        coder_for(dataclasses.make_dataclass("Line", ["sku"]), SIGNED).unpack(payload)


def test_a_failing_codec_is_named_without_its_message():
    class Failing(Json):
        def decode(self, data):
            raise KeyError(data)

    class Wordy(Json):
        def encode(self, value):
            return json.dumps(value)

    with pytest.raises(EncodeError, match="Failing raised KeyError") as caught:
        coder_for(None, Failing()).pack("hunter2")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(EncodeError, match="as str, not as bytes"):
        coder_for(None, Wordy()).pack(1)


def test_codecs_miss_each_others_entries():
    class Other(Json):
        pass

    coders = [coder_for(None, codec) for codec in (None, "json", SIGNED, Json(), Other())]
    for writer in coders:
        for reader in set(coders) - {writer}:
            with pytest.raises(Unreadable, match="another codec"):
                reader.unpack(writer.pack(1)[0])

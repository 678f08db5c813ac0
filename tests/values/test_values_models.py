"""Models come back by their declared type, and two releases never misread each other."""

import abc
import dataclasses
import enum
import os
import pathlib
import subprocess
import sys
import typing
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, NewType, Protocol, TypedDict, TypeVar

import attrs
import msgspec
import pydantic
import pytest
from typing_extensions import TypeAliasType
from value_samples import (
    Colour,
    DataRow,
    Event,
    Line,
    Money,
    Order,
    Point,
    Row,
    Slotted,
    check_round_trip,
    coder_for,
    hit,
)

from tiered._base.errors import ConfigError, EncodeError
from tiered._values.codecs import SignedPickle
from tiered._values.coder import Unreadable

T = TypeVar("T")


class Basket(TypedDict):
    first: Line
    rest: typing.NotRequired["list[Money]"]


class HasSku(Protocol):
    sku: str


@dataclasses.dataclass
class Tree:
    children: "list[Tree]"
    leaf: "Money | None" = None
    unknown: "OnlyForTypeCheckers" = None  # noqa: F821


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@dataclasses.dataclass
class LineBox(Box[Line]):
    pass


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]
    next: "Page[T] | None" = None


def line():
    return Line("a", ["new"])


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (float, 1),
        (int, "lie"),
        (Line, {"lie": (1,)}),
        (list[int], (1, 2)),
        (dict, {"price": Decimal(1)}),
        (Any, {1: {2}}),
        (object, (1,)),
        (pydantic.BaseModel | msgspec.Struct | enum.Enum | Order, Order(id=1)),
        (typing.LiteralString | typing.Self | typing.Hashable, "text"),
        (list["Unresolved"], [1]),  # noqa: F821
        (HasSku, {"sku": 1}),
        (pathlib.PurePath, pathlib.Path("a")),
        (Sequence[Line], (line(),)),
        (Iterable[Line], [line()]),
        (Mapping[Colour, tuple[Line, ...]], {Colour.RED: (line(),)}),
        (Basket, {"first": line(), "rest": [Money(Decimal(1))]}),
        (Point, (1, 2)),
        (NewType("Special", Line), line()),
        (Literal[Colour.RED, "none"], Colour.RED),
        (Annotated[Line | None, object()], line()),
        (list[Line | Order | Money], [Order(id=1), line(), Money(Decimal(1))]),
        (TypeAliasType("Lines", list[Line]), [line()]),
        (TypeVar("Bound", bound=Line), line()),
        (Tree, Tree([Tree([], Money(Decimal(1)))])),
        (Box[Line], Box[Line](line())),
        (LineBox, LineBox(line())),
        (Page[Line], Page[Line](items=[line()], next=Page[Line](items=[]))),
        (Page[Line], Page(items=[line()])),
        (pydantic.RootModel[list[Line]], pydantic.RootModel[list[Line]]([line()])),
    ],
    ids=lambda item: None,
)
def test_loose_and_lying_annotations_give_the_exact_value(hint, value):
    check_round_trip(value, hint)


def test_more_models_than_extension_codes():
    models = [dataclasses.make_dataclass(f"Model{number}", ["a"]) for number in range(140)]
    check_round_trip([model([1]) for model in models], list[typing.Union[*models]])


def test_two_models_of_one_name_and_shape_stay_apart():
    one, other = (dataclasses.make_dataclass("Item", ["a"]) for _ in range(2))
    check_round_trip([one(1), other(1)], list[one | other])


def test_no_constructor_validator_or_converter_runs_again():
    @dataclasses.dataclass
    class Plain:
        count: int
        seed: dataclasses.InitVar[int]
        later: int = dataclasses.field(init=False)

        def __post_init__(self, seed):
            self.count += seed
            self.derived = [self.count]

    class Struct(msgspec.Struct, dict=True):
        counts: list[int]

        def __post_init__(self):
            self.counts.append(1)
            self.derived = [1]

    @attrs.define
    class Attrs:
        count: int = attrs.field(converter=lambda count: count + 1)

    class Model(pydantic.BaseModel):
        count: Annotated[int, pydantic.AfterValidator(lambda count: count + 1)]

    @pydantic.dataclasses.dataclass
    class Validated:
        count: Annotated[int, pydantic.AfterValidator(lambda count: count + 1)]

    for value in Plain(1, 1), Struct([]), Attrs(1), Model(count=1), Validated(1):
        check_round_trip(value, type(value))


def test_pydantic_state_survives():
    class User(pydantic.BaseModel, extra="allow"):
        name: str = pydantic.Field(alias="userName")
        joined: datetime
        site: pydantic.HttpUrl
        roles: list[str] = []
        _visits: list[Line] = pydantic.PrivateAttr(default_factory=list)

    user = User(userName="a", joined="2020-01-01T00:00Z", site="https://example.org", pets=["cat"])
    user._visits.append(line())
    coder = coder_for(User)
    back = coder.unpack(coder.pack(user)[0])[0]
    assert back == user
    assert back.model_dump_json(exclude_unset=True) == user.model_dump_json(exclude_unset=True)
    check_round_trip(user, User)


def test_secrets_and_excluded_fields_are_never_stored():
    class Account(pydantic.BaseModel):
        token: pydantic.SecretStr | None = None
        password: str = pydantic.Field("", exclude=True)

    @pydantic.dataclasses.dataclass
    class Login:
        password: str = pydantic.Field(exclude=True)

    coder = coder_for(Account | Login)
    with pytest.raises(EncodeError, match=r"value\.token .*SecretStr"):
        coder.pack(Account(token="hunter2"))
    for value in Account(password="hunter2"), Login("hunter2"):
        with pytest.raises(EncodeError, match=r"value\.password .*exclude=True"):
            coder.pack(value)
    check_round_trip(Account(), Account)


@dataclasses.dataclass
class Wrapping:
    colour: str


@dataclasses.dataclass
class Gift(Line):
    wrapping: Wrapping | None = None


def test_subclasses_of_declared_models_need_no_mention():
    class Rush(Order):
        hours: list[int]

    check_round_trip([Order(id=1), Rush(id=2, hours=[3])], list[Order])
    check_round_trip(Gift("a", ["new"], None, Wrapping("red")), Line)
    check_round_trip(Page[Line](items=[line()]), Page | Line)


def test_more_subclasses_than_extension_codes():
    models = [type(f"Line{number}", (Line,), {}) for number in range(40)]
    check_round_trip([model("a", []) for model in models], list[Line])


def test_a_payload_cannot_name_a_model_that_descends_from_none_declared():
    payload = coder_for(Line).pack(Gift("a", []))[0]
    with pytest.raises(Unreadable, match="neither registered nor declared"):
        coder_for().unpack(payload)


def test_subclasses_that_cannot_be_told_apart_are_refused():
    twins = [type("Twin", (Line,), {}) for _ in range(2)]
    with pytest.raises(EncodeError, match="several called Twin"):
        coder_for(Line).pack(twins[0]("a", []))


@pytest.mark.parametrize(("hint", "codec"), [(Line, None), (None, SignedPickle("secret"))])
def test_an_undeclared_model_that_gains_a_field_is_a_miss(monkeypatch, hint, codec):
    def release(*fields):
        cls = dataclasses.make_dataclass("Gift", fields, bases=(Line,))
        cls.__module__ = __name__
        monkeypatch.setitem(globals(), "Gift", cls)
        return cls

    payload = coder_for(hint, codec).pack([release()("a", [])])[0]
    same = release()
    assert coder_for(hint, codec).unpack(payload)[0] == [same("a", [])]
    release(("card", str, ""))
    with pytest.raises(Unreadable, match="other fields"):
        coder_for(hint, codec).unpack(payload)


def test_a_model_that_lacks_a_field_comes_back_without_it():
    slotted, struct = Slotted(1), Event(event_id=1)
    del slotted.item, struct.detail
    for value in Order.model_construct(), slotted:
        check_round_trip(value, Order | Slotted)
    with pytest.raises(EncodeError):
        coder_for(Event).pack(struct)


def test_a_frozen_model_that_can_still_change_is_not_shared():
    @dataclasses.dataclass(frozen=True)
    class Lazy:
        text: str

        @cached_property
        def words(self):
            return self.text.split()

    class Private(pydantic.BaseModel, frozen=True):
        _count: int = 0

    _, held, thaw, _ = coder_for(Lazy).pack(Lazy("a b"))
    hit(held, thaw).words.append("c")
    assert hit(held, thaw).words == ["a", "b"]
    _, held, thaw, _ = coder_for(Private).pack(Private())
    hit(held, thaw)._count = 1
    assert hit(held, thaw)._count == 0


def test_another_process_reads_the_payload_and_hashes_afresh():
    script = """
import sys, attrs, msgspec
from tiered._values.coder import Coder

@attrs.frozen(cache_hash=True)
class A:
    name: str

class S(msgspec.Struct, frozen=True, cache_hash=True):
    name: str

value = {A("a"), S("s")}
coder = Coder(set[A | S] if sys.argv[1:] else set[S | A], None, copy=True, shared=True)
if sys.argv[1:]:
    print(coder.unpack(bytes.fromhex(sys.argv[1]))[0] == value)
else:
    print(coder.pack(value)[0].hex())
"""

    def run(seed, *args):
        command = [sys.executable, "-c", script, *args]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, env=environment, text=True).strip()

    assert run("2", run("1")) == "True"


@dataclasses.dataclass(eq=False)
class Identity:
    id: int


@dataclasses.dataclass
class Failure(Exception):
    code: int


class Ordinary:
    pass


@pytest.mark.parametrize("value", [Identity(1), Failure(1), Ordinary()])
def test_a_declared_class_that_cannot_be_restored_from_its_fields_is_pickled(value):
    coder = coder_for(type(value), secrets=(b"secret",))
    back = coder.unpack(coder.pack(value)[0])[0]
    assert (type(back), vars(back)) == (type(value), vars(value))


@pytest.mark.parametrize("hint", [Iterator[int], typing.Generator[int, None, None], AsyncIterator])
def test_a_generator_type_is_refused_whatever_the_codec(hint):
    with pytest.raises(ConfigError, match="Return a list"):
        coder_for(hint, SignedPickle("secret"), copy=False, shared=False)


def test_json_names_an_orm_model_as_such():
    for hint in Row, DataRow:
        with pytest.raises(ConfigError, match=f"{hint.__name__}: it is an ORM model"):
            coder_for(list[hint], "json")


def test_an_abstract_model_may_be_named_beside_its_subclasses():
    @dataclasses.dataclass
    class Shape(abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    @dataclasses.dataclass
    class Square(Shape):
        side: int

        def area(self):
            return self.side**2

    check_round_trip(Square(2), Shape | Square)


def item(*fields, name="Item"):
    return dataclasses.make_dataclass(name, fields)


def model(**fields):
    return pydantic.create_model("Item", **fields)


def releases():
    old = item(("id", int))
    yield old, old(1), item(("id", int), ("stock", int, 0))
    yield old, old(1), item(("id", str))
    yield old, old(1), item(("key", int))
    yield old, old(1), item(("id", int), name="Other")
    yield old, old(1), dict
    yield old, old(1), None
    yield list[old], [old(1)], old
    yield dict, {"id": 1}, old
    yield None, {"id": 1}, old
    outer = item(("inner", old), name="Outer")
    yield outer, outer(old(1)), item(("inner", item(("id", float))), name="Outer")
    old = model(id=(int, ...))
    yield old, old(id=1), model(id=(int, ...), stock=(int, 0))
    yield old, old(id=1), model(id=(Decimal, ...))
    old = enum.Enum("State", ["NEW", "PAID"])
    yield old, old.NEW, enum.Enum("State", ["OPEN", "PAID"])
    yield old, old.NEW, enum.Enum("State", ["PAID", "NEW"])
    yield dict[str, int], {"id": 1}, dict[str, str]
    yield None, [1], dict[str, int]
    yield tuple[int, int], (1, 2), tuple[int, int, int]
    yield Literal["new"], "new", Literal["open"]
    yield TypedDict("Item", {"id": int}), {"id": 1}, TypedDict("Item", {"id": int, "stock": int})
    yield TypedDict("Item", {"id": int}), {"id": 1}, TypedDict("Item", {"id": str})


@pytest.mark.parametrize(("writer", "value", "reader"), list(releases()), ids=lambda item: "")
def test_another_release_misses(writer, value, reader):
    payload = coder_for(writer).pack(value)[0]
    with pytest.raises(Unreadable):
        coder_for(reader).unpack(payload)


@pytest.mark.parametrize("codec", [None, "json", SignedPickle("secret")])
@pytest.mark.parametrize(
    "hint", [dict[str, int], dict, Mapping[str, float] | None, TypedDict("Item", {"id": int})]
)
def test_built_in_values_pass_between_declared_and_undeclared(hint, codec):
    for writer, reader in (hint, None), (None, hint), (hint, dict[str, Any]):
        payload = coder_for(writer, codec).pack({"id": 1})[0]
        assert coder_for(reader, codec).unpack(payload)[0] == {"id": 1}


def test_the_same_model_spelled_differently_is_a_hit():
    one = item(("id", int | None), ("tags", list[str]))
    other = item(("id", "None | int"), ("tags", Annotated[typing.List[str], "note"]))  # noqa: UP006
    payload = coder_for(one).pack(one(1, []))[0]
    assert coder_for(other | None).unpack(payload)[0] == other(1, [])

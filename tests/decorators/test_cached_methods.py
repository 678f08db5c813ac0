import abc
import asyncio
import dataclasses
import enum
import functools
import inspect
import threading
import weakref
from unittest import mock

import msgspec
import pydantic
import pytest
from django.utils.decorators import method_decorator

from tiered import ConfigError


def test_self_is_never_silently_ignored(cached):
    class Shop:
        @cached
        def price(self, id):
            return 1

    with pytest.raises(TypeError, match=r"'self' of .*Shop.price.*key=.*ignore=\['self'\]"):
        Shop().price(1)


def test_helpers_are_bound_like_the_method(ns, calls):
    class Shop:
        def __init__(self, name):
            self.name = name

        @ns.cached(key=lambda self, id: (self.name, id))
        def price(self, id: int):
            """In cents."""
            calls.append(id)
            return f"{self.name}{len(calls)}"

    a, b = Shop("a"), Shop("b")
    assert [a.price(7), b.price(7), Shop("a").price(id=7), Shop.price(a, 7)] == [
        *("a1", "b2", "a1", "a1")
    ]
    assert a.price.key(7) == Shop.price.key(a, 7) == ("a", 7)
    assert a.price.invalidate(7) is True
    assert [a.price(7), b.price(7), b.price.refresh(id=7), b.price(7)] == ["a3", "b2", "b4", "b4"]
    assert a.price == a.price != b.price
    assert len({a.price, a.price}) == 1
    assert (a.price.__name__, a.price.__doc__, a.price.__self__) == ("price", "In cents.", a)
    assert str(inspect.signature(a.price)) == "(id: int)"
    assert [name for name in vars(Shop) if "tiered" in name] == []


def test_async_methods_and_super(cached, calls):
    class Shop:
        @cached(ignore=["self"])
        async def price(self, id):
            calls.append(id)
            return len(calls)

    class Outlet(Shop):
        async def price(self, id):
            await super().price.invalidate(id)
            return -await super().price(id)

    async def main():
        return [await Shop().price(1), await Shop().price(1), await Outlet().price(1)]

    assert asyncio.run(main()) == [1, 1, -2]
    assert inspect.iscoroutinefunction(Shop().price)
    assert inspect.iscoroutinefunction(Shop.price)


def test_class_and_static_methods_in_either_order(cache, calls):
    def load(*arguments):
        calls.append(arguments)
        return len(calls)

    class Shop:
        @classmethod
        @cache.cached
        def class_outside(cls, id):
            return load(cls, id)

        @cache.cached
        @classmethod
        def class_inside(cls, id):
            return load(cls, id)

        @staticmethod
        @cache.cached
        def static_outside(id):
            return load(id)

        @cache.cached
        @staticmethod
        def static_inside(id):
            return load(id)

    class Outlet(Shop):
        pass

    for name in ("class_outside", "class_inside", "static_outside", "static_inside"):
        calls.clear()
        on_class, on_instance = getattr(Shop, name), getattr(Shop(), name)
        assert [on_class(7), on_instance(id=7)] == [1, 1]
        on_class.invalidate(7)
        assert [on_instance(7), on_instance.refresh(7), on_class(7)] == [2, 3, 3]
        getattr(Outlet, name)(7)
        assert calls == ([(Shop, 7)] * 3 + [(Outlet, 7)] if "class" in name else [(7,)] * 3)


def test_methods_of_one_name_in_two_classes_stay_apart(cache):
    class A:
        @cache.cached(ignore=["self"])
        def active(self):
            return "a"

    class B:
        @cache.cached(ignore=["self"])
        def active(self):
            return "b"

    assert [A().active(), B().active(), A().active()] == ["a", "b", "a"]


@pytest.mark.parametrize("base", [object, abc.ABC, pydantic.BaseModel, msgspec.Struct])
def test_a_record_is_its_own_key_under_any_metaclass(cache, calls, base):
    class Shop(base):
        name: str

        @cache.cached
        def price(self, id):
            calls.append(id)
            return f"{self.name}{len(calls)}"

    if base in (object, abc.ABC):
        Shop = dataclasses.dataclass(frozen=True, slots=True)(Shop)
    a, b = Shop(name="a"), Shop(name="b")
    assert [a.price(1), b.price(1), Shop(name="a").price(1)] == ["a1", "b2", "a1"]
    a.price.invalidate(1)
    assert a.price(1) == "a3"


def test_mock_sees_a_method(cache):
    class Shop:
        @cache.cached(ignore=["self"])
        def price(self, id):
            return 1

    shop = Shop()
    with mock.patch.object(Shop, "price", autospec=True, return_value=2) as price:
        assert shop.price(7) == 2
    price.assert_called_once_with(shop, 7)
    assert shop.price(7) == shop.price.refresh(7) == 1
    double = mock.create_autospec(Shop, instance=True)
    double.price(7)
    with pytest.raises(TypeError):
        double.price(7, 8)


def test_enums_and_properties(cache, ns, calls):
    class Plan(enum.Enum):
        free = 1

        @ns.cached
        def quota(self):
            calls.append(self)
            return len(calls)

        @property
        @cache.cached
        def title(self):
            calls.append(self)
            return self.name

    assert list(Plan) == [Plan.free]
    assert [Plan.free.quota(), Plan.free.quota(), Plan.free.quota.refresh()] == [1, 1, 2]
    assert (Plan.free.title, Plan.free.title, len(calls)) == ("free", "free", 3)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def test_helpers_are_bound_under_any_stack_of_decorators(cache, calls):
    def price(self, id=1):
        calls.append(id)
        return len(calls)

    def cached(name):
        return cache.cached(name=name, ignore=["self"])

    class Shop:
        above = logged(logged(cached("above")(price)))
        below = cached("below")(logged(price))
        assigned = cached("assigned")(price)
        of_class = classmethod(logged(cached("of_class")(price)))

    shop = Shop()
    for method in (shop.above, shop.below, shop.assigned, shop.of_class, shop.above.__wrapped__):
        method(7)
        loads = len(calls)
        assert method.invalidate(7) is True
        assert [method(7), method.refresh(7), method(7)] == [loads + 1, loads + 2, loads + 2]


def test_helpers_that_nothing_has_bound_refuse(ns):
    class Shop:
        pass

    Shop.price = ns.cached(lambda self, id=1: id, ignore=["self"])
    with pytest.raises(TypeError, match=r"not bound here.*pass the instance"):
        Shop().price.invalidate(7)
    assert Shop.price.key(Shop(), 7) == Shop.price.key(None, 7) == 7


def test_djangos_method_decorator_counts_the_instances_state(cached, calls):
    class Report:
        @method_decorator(cached)
        def total(self, year: int) -> str:
            calls.append(year)
            return f"{year} {vars(self)}"

    report = Report()
    assert [report.total(1), Report().total(year=1), calls] == ["1 {}", "1 {}", [1]]
    report.currency = "usd"
    assert report.total(1) == "1 {'currency': 'usd'}"
    assert not hasattr(report.total, "invalidate")
    gone, report = weakref.ref(report), None
    assert gone() is None


def test_the_namespace_invalidates_a_method_decorators_calls(ns, calls):
    @dataclasses.dataclass
    class Report:
        currency: str

        @method_decorator(ns.cached)
        async def total(self, year):
            calls.append(year)
            return len(calls)

    def read():
        return [asyncio.run(Report(each).total(1)) for each in ("eur", "usd")]

    assert read() == read() == [1, 2]
    ns.invalidate(1)
    assert read() == [3, 4]


@pytest.mark.parametrize(("options", "loads"), [({}, 2), ({"ignore": ["self"]}, 1)])
def test_an_instance_that_holds_a_handle_has_to_be_ignored(cached, calls, caplog, options, loads):
    class Report:
        @method_decorator(cached(**options))
        def total(self, year):
            calls.append(year)
            return year

    report = Report()
    report.lock = threading.Lock()
    assert [report.total(1), report.total(1), len(calls)] == [1, 1, loads]
    assert ("ignore=" in caplog.text) == (loads == 2)


def test_in_a_method_decorators_list_the_cache_has_to_come_last(cache, calls):
    def total(self, year):
        calls.append(year)
        return year

    class Report:
        last = method_decorator([logged, cache.cached(name="last")])(total)
        apart = method_decorator(cache.cached(name="apart"))(method_decorator(logged)(total))
        first = method_decorator([cache.cached(name="first"), logged])(total)

    assert [Report().last(1), Report().apart(2)] * 2 == [Report().last(1), Report().apart(2), 1, 2]
    assert calls == [1, 2]
    with pytest.raises(ConfigError, match="a method_decorator of its own"):
        Report().first(1)


def test_a_call_leaves_no_trace_on_the_instance(ns):
    class Shop:
        @ns.cached(ignore=["self"])
        def price(self, id):
            return id

    class Slotted:
        __slots__ = ()
        price = vars(Shop)["price"]

    shop, slotted = Shop(), Slotted()
    with mock.patch.object(shop, "price", return_value=0):
        assert shop.price(7) == 0
    assert slotted.price.key(7) == shop.price.key(7) == 7
    assert (shop.price(7), shop.price(id=7), slotted.price(7), vars(shop)) == (7, 7, 7, {})
    gone, shop = weakref.ref(shop), None
    assert gone() is None

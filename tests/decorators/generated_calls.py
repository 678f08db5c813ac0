"""Makes a program with one cached function from a seed, and calls that nearly repeat each other."""

import functools
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from inspect import Parameter, Signature
from typing import NamedTuple

from near_twins import DIFFERENT_KEYS, EQUAL_KEYS, OTHERS, describe

LANGUAGE = ContextVar("language", default="en")
POOL = ThreadPoolExecutor(2)
UNSET = object()


class Database:
    """What the programs read besides their arguments. Each test begins it anew."""

    def reset(self):
        self.versions, self.price, self.queries = {}, 0, 0

    def row(self, arguments, more):
        """With `more` in its order, which the function can see though it names the same row."""
        self.queries += 1
        self.last = str([*map(describe, arguments), sorted(map(describe, more.items()))])
        return f"{self.last} {list(more)} v{self.versions.get(self.last, 0)}"

    def update_last(self):
        self.versions[self.last] = self.versions.get(self.last, 0) + 1


DATABASE = Database()


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def names_run(function):
    """Uses a name that a wrapper which runs an event loop would use too."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        assert not getattr(DATABASE, "running", None) or DATABASE.run
        return function(*args, **kwargs)

    return wrapper


def awaits(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


def counts_arguments(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return f"{function(*args, **kwargs)} from {len(args)} and {list(kwargs)}"

    return wrapper


def takes_a_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, style="plain", **kwargs):
        return f"{function(*args, **kwargs)} in {style}"

    return wrapper


def injects_db(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(object(), *args, **kwargs)

    return wrapper


_MODULE = """\
from dataclasses import dataclass
from django.utils.decorators import method_decorator
from generated_calls import *

price = cache.namespace("prices").cached(lambda id: DATABASE.price)
greeting = cache.namespace("greetings", vary_by=language).cached(lambda id: language())
"""
_READS = ["''", "''", "price(1)", "list(POOL.map(price, [1]))", "greeting(1)"]
_BINDINGS = ["function"] * 4 + ["method", "classmethod", "staticmethod", "method_decorator"]


def language():
    return LANGUAGE.get()


class Call(NamedTuple):
    receiver: int
    args: list
    kwargs: dict
    language: str


class Source(str):
    """Stands in a signature as it is written."""

    __repr__ = str.__str__


class Program:
    def __init__(self, chance):
        self._chance = chance
        self.memoized = chance.random() < 0.5
        self.is_async = chance.random() < 0.3
        self.binding = chance.choice(_BINDINGS if self.memoized else _BINDINGS[:-1])
        self.has_key = chance.random() < 0.3
        self.injected = self.binding == "function" and chance.random() < 0.2
        self.has_session = chance.random() < 0.3
        self.always_stores = True
        # A namespace takes `key` at its word, and 7 and "7" are one key there.
        self._groups = DIFFERENT_KEYS + EQUAL_KEYS * (self.memoized or not self.has_key)
        self._groups += OTHERS * self.memoized
        self._twins, self._defaults = {}, {}
        self._parameters = self._draw_parameters()
        self._below = self._draw_wrappers()
        self.source = _MODULE + self._definition()

    def run(self, cache):
        """The callables of one process: one for each instance, if it is a method."""
        scope = {"__name__": __name__, "cache": cache, "DEFAULTS": self._defaults}
        exec(self.source, scope)
        if self.binding == "function":
            return [scope["f"]] * 2
        return [scope["Shop"](number).f for number in range(2)]

    def draw_call(self, like=None):
        """With `like`, it differs from that in one respect at most."""
        chance = self._chance
        choices = dict(like or {})
        for name, twins in [*self._twins.items(), ("receiver", [0, 1]), ("language", ["en", "fr"])]:
            choices.setdefault(name, chance.choice(twins))
            if chance.random() < 1 / (len(self._twins) + 1):
                choices[name] = chance.choice(twins)
        if not like or chance.random() < 0.3:
            choices["spelling"] = chance.getrandbits(16)
        return choices, self._spell(choices)

    def _spell(self, choices):
        args, kwargs, bits = [], {}, choices["spelling"]
        # Nothing says which of two ignored arguments is the injected one, but a keyword.
        positional = not (self.injected and (self.has_session or bits & 3))
        for each in self._parameters:
            bits >>= 2
            value = object() if each.name == "session" else choices[each.name]
            if each.kind is each.VAR_POSITIONAL:
                args += [value, value][: bits % 3 * positional]
            elif each.kind is each.VAR_KEYWORD:
                kwargs |= [{}, {"x": value}, {"x": value, "y": 1}, {"y": 1, "x": value}][bits & 3]
            elif each.default is not each.empty and not bits & 3:
                positional = False
            elif each.kind is each.POSITIONAL_ONLY or (
                positional and each.kind is each.POSITIONAL_OR_KEYWORD and bits & 1
            ):
                args.append(value)
            else:
                kwargs[each.name], positional = value, False
        if "takes_a_keyword" in self._below and bits & 4:
            kwargs["style"] = "bold"
        return Call(choices["receiver"], args, kwargs, choices["language"])

    def _draw_parameters(self):
        chance = self._chance
        names = chance.sample(["a", "b", "key", "token"], chance.choice([1, 1, 2, 2, 3]))
        names += ["session"] * self.has_session
        chance.shuffle(names)
        ordinary = [Parameter.POSITIONAL_OR_KEYWORD] * 4 + [Parameter.KEYWORD_ONLY]
        kinds = chance.choices(ordinary + [Parameter.POSITIONAL_ONLY] * (not self.injected), k=4)
        parameters, optional = [], False
        for name, kind in zip(names, sorted(kinds[: len(names)]), strict=True):
            optional |= kind is not Parameter.POSITIONAL_ONLY and chance.random() < 0.3
            parameters.append(self._parameter(name, kind, optional))
        for name, kind in ("rest", Parameter.VAR_POSITIONAL), ("more", Parameter.VAR_KEYWORD):
            if not self.has_key and chance.random() < 0.2:
                parameters.append(self._parameter(name, kind, False))
        return sorted(parameters, key=lambda each: each.kind)

    def _parameter(self, name, kind, optional):
        chance, default, annotation = self._chance, Parameter.empty, Parameter.empty
        if name == "session":
            return Parameter(name, kind, default=None if optional else default)
        twins = self._twins[name] = chance.choice(self._groups)
        if optional:
            self._defaults[name] = chance.choice(twins + [UNSET] * (not self.has_key))
            default = Source(f"DEFAULTS[{name!r}]")
        types = sorted({type(each).__name__ for each in twins})
        if {*types} <= {"int", "str", "bool", "tuple"} and chance.random() < 0.5:
            annotation = Source(" | ".join(types))
        elif chance.random() < 0.5:  # One that most of the arguments do not keep to.
            self._defaults[f"type of {name}"] = type(chance.choice(twins))
            annotation = Source(f"DEFAULTS['type of {name}']")
        return Parameter(name, kind, default=default, annotation=annotation)

    def _draw_wrappers(self):
        wrappers = ["passes_on", "names_run"]
        if self.is_async:
            wrappers.append("awaits")
        elif not self.has_key:  # With `key`, its author says that nothing else counts.
            wrappers.append("counts_arguments")
            # Beside `**more`, nothing says that its keyword is not the function's.
            wrappers += ["takes_a_keyword"] * ("more" not in self._twins)
        below = self._chance.sample(wrappers, self._chance.choice([0, 0, 0, 1, 1, 2]))
        return below + ["injects_db"] * self.injected

    def _decorator(self, named):
        chance, options = self._chance, []
        ignored = ["db"] * self.injected + ["session"] * self.has_session
        ignored += ["cls"] * (self.binding == "classmethod")
        ignored += ["self"] * (self.binding == "method" and not self.memoized and not self.has_key)
        if self.has_key:
            own = self.binding == "method"
            items = ", ".join(["self.number"] * own + named)
            options.append(f"key=lambda {', '.join(['self'] * own + named)}: ({items})")
        elif ignored:
            options.append(f"ignore={ignored}")
        if chance.random() < 0.3:
            options.append(chance.choice(["tags='t'", f"tags=lambda {named[0]}: 't'"]))
        if chance.random() < 0.15:
            self.always_stores = False
            refusals = [
                f"condition=lambda {named[0]}: len(repr({named[0]})) % 3",
                "unless=lambda r: len(r) % 2",
            ]
            options.append(chance.choice(refusals))
        owner = "cache" if self.memoized else "cache.namespace('things')"
        decorator = f"{owner}.cached({', '.join(options)})"
        return f"method_decorator({decorator})" if self.binding == "method_decorator" else decorator

    def _definition(self):
        chance, binding = self._chance, self.binding
        named = [name for name in self._twins if name not in ("rest", "more")]
        first = {"function": ["db"] * self.injected, "classmethod": ["cls"], "staticmethod": []}
        kind = min(self._parameters[0].kind, Parameter.POSITIONAL_OR_KEYWORD)
        leading = [Parameter(name, kind) for name in first.get(binding, ["self"])]
        seen = named + ["*rest"] * ("rest" in self._twins)
        if (binding == "method_decorator" and not self.has_key) or (
            binding == "method" and (self.memoized or self.has_key)
        ):
            seen.append("self.number")
        decorators = [binding] * (binding in ("classmethod", "staticmethod"))
        decorators += ["passes_on"] * (chance.random() < 0.2)
        decorators += [self._decorator(named), *self._below]
        more = "more" if "more" in self._twins else "{}"
        read = chance.choice(_READS)
        text = (
            "".join(f"@{each}\n" for each in decorators)
            + f"{'async ' * self.is_async}def f{Signature(leading + self._parameters)}:\n"
            + f"    return DATABASE.row([{', '.join(seen)}], {more}) + str({read})\n"
        )
        if binding == "function":
            return text
        return f"@dataclass\nclass Shop:\n    number: int\n{textwrap.indent(text, '    ')}"

"""Pickle, for the values that the exact format cannot hold.

A node may always unpickle its own bytes. They go to Redis only under the signature of the cache's
secret. The body is the signature, then in MessagePack the shapes of the classes and the pickle.
"""

import dis
import io
import pickle
from collections.abc import Callable
from functools import partial
from sys import getsizeof
from types import FunctionType
from typing import Any

from msgspec.msgpack import Decoder, encode

from tiered._base.interrupts import reraise_interrupt
from tiered._base.modules import loaded
from tiered._values import classes, labels, pickling, registry
from tiered._values.comparison import check_same
from tiered._values.declared import Declared
from tiered._values.format import Converted, Data, Opener, Packed, Thaw, Unpacked, header, same
from tiered._values.limits import MAX_MEMORY, too_large
from tiered._values.memory import footprint
from tiered._values.refusal import WAYS_OUT, OverLimit, Refusal, Unreadable, name_of
from tiered._values.responses import (
    has_credentials,
    is_request,
    is_response,
    refuse_personal_response,
)
from tiered._values.signing import Signer

Name = tuple[str, str]  # a module, and a qualified name in it
_BY_NAME = (type, FunctionType)
_read = Decoder(tuple[dict[Name, bytes], bytes]).decode


class Fallback:
    code = 4

    def __init__(
        self,
        declared: Declared,
        secrets: tuple[bytes, ...],
        on_local_only: Callable[[str], None] | None,
        *,
        copy: bool,
        shared: bool,
    ) -> None:
        self._header = header(self.code, declared.fingerprint)
        self._signer = Signer(secrets, b"tiered.pickles")
        self._on_local_only = on_local_only
        self._copy = copy
        self._shared = shared

    def write(self, value: Any, refusal: Refusal) -> Packed:
        """`refusal` is the exact format's, which tells where in the value the cause lies."""
        if isinstance(refusal, OverLimit):
            raise refusal
        pickler, found, pickled = _Pickler(), dict[Name, Any](), b""
        try:
            pickler.dump(value)
            pickled = pickler.file.getvalue()
            back = _load(found, pickled)
            converted = check_same(value, back) or pickler.inexact
        except Refusal as own:
            own.fix = own.fix or WAYS_OUT
            if own.reason == refusal.reason:
                own.steps = refusal.steps
            elif not (own.steps or type(value) is type(pickler.last)):
                own.steps = ["[...]"]
            raise
        except Exception as error:
            reraise_interrupt(error)
            # Only the error's class is passed on: its message may quote the value.
            failure = f"pickle raised {name_of(type(error))}"
            if not pickled:
                last = pickler.last
                failure += (
                    f" at {name_of(last if issubclass(type(last), _BY_NAME) else type(last))}"
                )
            refusal.reason += f", and {failure}"
            refusal.fix = refusal.fix or WAYS_OUT
            raise refusal from None
        held, thaw, size = self._hold(back if converted else value, pickled, found)
        thaw = Converted(thaw or same) if converted else thaw
        if not self._shared:
            return b"", held, thaw, size
        if pickler.secret or not self._signer.keys:
            self._keep_local(pickler.secret, refusal)
            return b"", held, thaw, size
        shapes = {(cls.__module__, cls.__qualname__): _shape(cls) for cls in pickler.met}
        data = encode((shapes, pickled))
        return b"".join((self._header, self._signer.signature(data), data)), held, thaw, size

    def _keep_local(self, secret: str, refusal: Refusal) -> None:
        why = (
            f"holds {secret}, which never goes to Redis. To share it, leave that out."
            if secret
            else "needs pickle, and only a signed pickle goes to Redis. To share it, give every"
            f" node the same Cache(secret=...). It needs pickle because {refusal}"
        )
        if self._on_local_only is None:
            raise Refusal(why.removesuffix("."))
        self._on_local_only(f"a value stays in this node: it {why}")

    def opener(self, recipe: bytes, same_type: bool) -> Opener:
        return self._open

    def _open(self, payload: Data, start: int) -> Unpacked:
        shapes, pickled = _read(self._signer.verified(memoryview(payload)[start:]))
        found: dict[Name, Any] = {}
        value = _load(found, pickled)
        for name, shape in shapes.items():  # Only now, since the pickle imports them.
            if isinstance(cls := loaded(*name), type) and _shape(cls) != shape:
                raise Unreadable("a class that has other fields here")
        return value, *self._hold(value, pickled, found)

    def _hold(
        self, value: Any, pickled: bytes, found: dict[Name, Any]
    ) -> tuple[object, Thaw | None, int]:
        if self._copy:
            return pickled, partial(_load, found), getsizeof(pickled)
        if (size := footprint(value)) > MAX_MEMORY:
            raise too_large()
        return value, None, size


class _Pickler(pickling.Pickler):
    """Applies the exact format's refusals and conversions, and notes any secret in the value."""

    last: Any = None
    secret = ""  # what keeps the value out of Redis
    inexact = False

    def reducer_override(self, value: Any) -> Any:
        self.last, cls = value, type(value)
        self.met[cls], kind = None, registry.kind_for(cls)
        if kind is None and _is_ordinary(cls):
            return NotImplemented
        if cls is object:
            raise Refusal("is of type object", "No copy would equal it: use an enum member")
        refuse_personal_response(value)
        if classes.is_secret(cls):
            self.secret = f"a {name_of(cls)}"
        elif name := classes.excluded_field(value):
            self.secret = f"{cls.__name__}.{name}, a field with exclude=True"
        elif has_credentials(value):
            self.secret = "an HTTP request with credentials"
        if kind is None:
            return NotImplemented
        self.inexact |= kind.inexact
        return kind.reduce(value) if kind.reduce else NotImplemented


@classes.by_class
def _is_ordinary(cls: type) -> bool:
    has_secrets = classes.is_secret(cls) or classes.excluded_fields(cls)
    return not (cls is object or has_secrets or is_response(cls) or is_request(cls))


class _Unpickler(pickle.Unpickler):
    """Remembers what each name stood for, so a local copy outlives a reload of its module."""

    found: dict[Name, Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self.found:
            self.found[module, name] = super().find_class(module, name)
        return self.found[module, name]


def _load(found: dict[Name, Any], pickled: bytes) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.found = found
    return unpickler.load()


@classes.by_class
def _shape(cls: type) -> bytes:
    """Changes when a class gains or loses a field, or an attribute that its `__init__` sets."""
    if classes.is_model(cls) or registry.kind_for(cls):
        return labels.label_of(cls)[2]
    if hasattr(cls, "__setstate__"):  # It restores its older states by itself.
        return b""
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in cls.__mro__)
    steps = (step for code in codes if code for step in dis.get_instructions(code))
    return labels.digest(
        str(sorted({each.argval for each in steps if each.opname == "STORE_ATTR"}))
    )

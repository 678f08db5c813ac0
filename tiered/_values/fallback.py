"""Pickle, for the values that the exact format cannot hold.

A node may always unpickle its own bytes. They go to Redis only under the signature of the cache's
secret. The body is the signature, then the pickle with the labels of its classes.
"""

import io
import pickle
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from tiered._base.interrupts import reraise_interrupt
from tiered._values import classes, pickling, registry, responses
from tiered._values.foreign import hold, hold_checked
from tiered._values.format import Data, Opener, Packed, Unpacked, header
from tiered._values.refusal import WAYS_OUT, OverLimit, Refusal, name_of
from tiered._values.signing import Signer

Name = tuple[str, str]  # a module, and a qualified name in it


class Fallback:
    code, name = 4, "pickle"

    def __init__(
        self,
        fingerprint: bytes,
        secrets: tuple[bytes, ...],
        on_local_only: Callable[[str], None] | None,
        *,
        copy: bool,
        shared: bool,
    ) -> None:
        self._header = header(self.code, fingerprint)
        self._signer = Signer(secrets, b"tiered.pickles")
        self._on_local_only, self._copy, self._shared = on_local_only, copy, shared

    def write(self, value: Any, refusal: Refusal) -> Packed:
        """`refusal` is the exact format's, which tells where in the value the cause lies."""
        if isinstance(refusal, OverLimit):
            raise refusal
        pickler, load, pickled = _Pickler(), partial(_load, {}), b""
        try:
            pickler.dump(value)
            pickled = pickler.file.getvalue()
            held = hold_checked(value, pickled, load, self._copy, pickler.inexact)
        except Refusal as own:
            own.fix = own.fix or WAYS_OUT
            if own.reason == refusal.reason:
                own.steps = refusal.steps
            elif not (own.steps or type(value) is type(pickler.last)):
                own.steps = ["[...]"]
            raise
        except Exception as error:
            reraise_interrupt(error)
            last = pickler.last
            culprit = last if issubclass(type(last), type | FunctionType) else type(last)
            # Only the error's class is passed on: its message may quote the value.
            refusal.reason += f", and pickle raised {name_of(type(error))}"
            refusal.reason += "" if pickled else f" at {name_of(culprit)}"
            refusal.fix = refusal.fix or WAYS_OUT
            raise refusal from None
        if self._shared and self._signer.keys and not pickler.secret:
            data = pickling.with_labels(pickled, pickler.met)
            return b"".join((self._header, self._signer.signature(data), data)), *held
        if self._shared:
            self._keep_local(pickler.secret, refusal)
        return b"", *held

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
        load = partial(_load, {})
        value, pickled = pickling.loads(self._signer.verified(memoryview(payload)[start:]), load)
        return value, *hold(value, bytes(pickled), load, self._copy)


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
        responses.refuse_personal_response(value)
        if classes.is_secret(cls):
            self.secret = f"a {name_of(cls)}"
        elif name := classes.excluded_field(value):
            self.secret = f"{cls.__name__}.{name}, a field with exclude=True"
        elif responses.has_credentials(value):
            self.secret = "an HTTP request with credentials"
        if kind is None:
            return NotImplemented
        self.inexact |= kind.inexact
        return kind.reduce(value) if kind.reduce else NotImplemented


@classes.by_class
def _is_ordinary(cls: type) -> bool:
    has_secrets = classes.is_secret(cls) or classes.excluded_fields(cls)
    return not (
        cls is object or has_secrets or responses.is_response(cls) or responses.is_request(cls)
    )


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

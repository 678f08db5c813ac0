"""Errors that mean "there is no such row": cached as absents, and raised again."""

from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from tiered._base.modules import loaded
from tiered._values import classes
from tiered._values.format import Data, header
from tiered._values.memory import footprint

CODE = 255
HEADER = header(CODE, bytes(8))
_BASE = "django.core.exceptions", "ObjectDoesNotExist"
_read = msgspec.msgpack.Decoder(tuple[str, str, tuple[str, ...]]).decode


@dataclass(frozen=True, slots=True)
class Raised:
    """An error as a value: its class and its message."""

    cls: type[BaseException]
    args: tuple[str, ...]

    def error(self) -> BaseException:
        """A new one for each caller, since an exception collects a traceback."""
        return BaseException.__new__(self.cls, *self.args)

    def throw(self) -> NoReturn:
        raise self.error()

    def encode(self) -> bytes:
        """As a payload."""
        return HEADER + msgspec.msgpack.encode(
            (self.cls.__module__, self.cls.__qualname__, self.args)
        )


def absence(error: BaseException) -> Raised | None:
    """None also for an error that carries more than its message, which would be lost."""
    if not classes.is_subclass(type(error), *_BASE) or vars(error).keys() - {"__notes__"}:
        return None
    if not all(type(arg) is str and arg.isprintable() for arg in error.args):
        return None
    return Raised(type(error), error.args)


def open_body(payload: Data, start: int) -> tuple[Raised, Raised, Any, int]:
    module, qualname, args = _read(payload[start:])
    base: Any = loaded(*_BASE)
    (cls,) = classes.named(base, module, qualname)
    raised = Raised(cls, args)
    return raised, raised, Raised.throw, footprint(raised)

"""Why a value cannot be stored, and where in it the cause lies."""

from typing import Self

from tiered._base.text import printable

WAYS_OUT = (
    'Convert it, use tiered.register_type, or keep it in the process with tiers="local", copy=False'
)
_SHOWN_STEPS = 12


class Unreadable(Exception):
    """The payload is corrupt, or of another shape, codec or format version."""


class Refusal(Exception):
    """Raised deep in a value. Each enclosing container adds its step on the way out."""

    def __init__(self, reason: str, fix: str = "", place: str = "") -> None:
        self.reason = reason
        self.fix = fix
        self.steps = [place] if place else []

    def __str__(self) -> str:
        steps = self.steps[::-1]
        place = "".join(steps[:_SHOWN_STEPS]) + ("..." if len(steps) > _SHOWN_STEPS else "")
        return printable(f"value{place} {self.reason}.{self.fix and f' {self.fix}.'}")

    def inside(self, step: str) -> Self:
        self.steps.append(step)
        return self


class OverLimit(Refusal):
    """The whole value is at fault, wherever that was noticed. Pickle is not tried."""

    def __str__(self) -> str:
        return f"value {self.reason}. {self.fix}."


def key_step(key: object) -> str:
    """A dict key as a step. Keys may be users' data, so only plain field names are shown."""
    if type(key) is str and len(key) <= 32 and key.isascii() and key.replace("_", "").isalpha():
        return f"[{key!r}]"
    return "[...]"


def name_of(cls: type) -> str:
    if cls.__module__ == "builtins":
        return cls.__qualname__
    return f"{cls.__module__}.{cls.__qualname__}"

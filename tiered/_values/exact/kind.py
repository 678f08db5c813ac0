"""How one class is taken apart and put together again."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tiered._values.refusal import Refusal

Copy = Callable[[Any], Any]

# MessagePack has 128 extension codes. Models are numbered from FIRST_MODEL, and those that
# find no code of their own share OVERFLOW, as [number, parts].
FIRST_MODEL = 64
OVERFLOW = 127


def faithful_text(value: Any) -> str:
    """A split for a path or a URL, which its own parser may take differently a second time."""
    text = str(value)
    if type(value)(text) != value:
        raise Refusal("changes when it is parsed again. Store it as a str.")
    return text


@dataclass(frozen=True, slots=True)
class Kind:
    cls: type
    split: Callable[[Any], Any]
    """A list or dict of the contents. Raises Refusal for an instance that cannot be stored."""
    build: Callable[[Any], Any]
    """The reverse of split. Its input is untrusted: it may raise, but must not run long."""
    frozen: bool = False
    """With immutable contents, callers may share an instance."""
    atom: bool = False
    """The parts are a mere spelling of the value, of any plain type, and not its contents."""
    weigh: Callable[[Any], int] = sys.getsizeof
    """The memory of an instance, contents aside."""
    fields: tuple[str, ...] | None = None
    """For a model, whose parts are attributes."""
    copier: Callable[[Copy], Copy | None] | None = None
    """Given a function that copies the parts, one that is quicker than split, copy and build."""

"""The signature of a user's function, whose annotations may name what only type checkers import."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_LAZILY: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _LAZILY["annotation_format"] = Format.FORWARDREF


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_LAZILY)

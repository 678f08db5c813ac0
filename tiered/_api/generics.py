"""The type variables of `Namespace` and `Result`. Python 3.11 has no defaults for them."""

from typing import TYPE_CHECKING, Any, Never

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Value = TypeVar("Value", default=Any)
    # None if a loader may return that.
    Absent = TypeVar("Absent", bound=None, default=Never)
    Default = TypeVar("Default", default=None)
else:
    from typing import TypeVar

    Value, Absent, Default = map(TypeVar, ("Value", "Absent", "Default"))

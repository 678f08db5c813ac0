"""An event for the user's `on_event` hook."""

import time
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Event:
    """What `on_event` receives.

    Attributes:
        kind: A fixed name, such as `"outage"`. The manual's page on monitoring lists them.
        message: The text that is also logged.
        level: As in `logging`.
        namespace: The namespace that it is about, if any.
        time: When it happened, as `time.time()` gives it.
    """

    __module__ = "tiered"

    kind: str
    message: str
    level: int
    namespace: str | None = None
    time: float = field(default_factory=time.time)

"""A loader's recent errors, which spare a failing origin the next load of those keys."""

from collections import OrderedDict
from collections.abc import Iterable
from types import TracebackType
from typing import NamedTuple

from tiered._core.parts import Part, Services
from tiered._core.reading.request import Request
from tiered._core.space import Space

# The least pause between two loads of a key whose stale value answers under `stale_on`.
STALE_PAUSE = 1.0


class _Failure(NamedTuple):
    error: Exception
    traceback: TracebackType | None
    at: float
    # An invalidation after this tick, of the key or one of these tags, ends the pause.
    tick: int
    tags: tuple[str, ...]
    storable: bool


class Failures(Part):
    def __init__(self, node: Services, space: Space) -> None:
        super().__init__(node)
        self._space = space
        # Oldest first.
        self.recent: OrderedDict[str, _Failure] = OrderedDict()

    def note(self, request: Request, texts: list[str], error: Exception) -> None:
        space, flight, now = self._space, request.flight, self._clock.now()
        if flight is None or not self._pause(error, stands_in=True):
            return
        for text in texts:
            tags = (
                *flight.read,
                *request.tags_of(text),
                *space.tags_of(request.query.keys[text], None),
            )
            self.forget((text,))
            with self._lock:
                self.recent[text] = _Failure(
                    error, error.__traceback__, now, flight.tick, tags, flight.storable
                )
        self.expire()

    def pausing(self, request: Request, text: str) -> Exception | None:
        """The error that this request takes instead of loading the key."""
        if (failure := self.recent.get(text)) is None:
            return None
        error, traceback, at, tick, tags, storable = failure
        if (
            self._clock.now() >= at + self._pause(error, stands_in=text in request.stand_ins)
            or self._history.key_changed(self._space.name, text, tick)
            or self._history.tags_changed(tags, tick)
        ):
            return None
        request.inherit(tags, storable=storable)
        # Otherwise the traceback would grow each time the error is raised.
        return error.with_traceback(traceback)

    def forget(self, texts: Iterable[str]) -> None:
        with self._lock:
            gone = [self.recent.pop(text, None) for text in texts]
        del gone  # Outside the lock: a traceback keeps the user's objects alive.

    def expire(self) -> None:
        recent, settings, gone = self.recent, self._space.settings, []
        oldest = self._clock.now() - max(settings.error_ttl, STALE_PAUSE)
        with self._lock:
            while recent and (
                len(recent) > settings.local_size or next(iter(recent.values())).at <= oldest
            ):
                gone.append(recent.popitem(last=False))

    def _pause(self, error: Exception, *, stands_in: bool) -> float:
        settings = self._space.settings
        excused = stands_in and isinstance(error, settings.stale_on)
        return max(settings.error_ttl, STALE_PAUSE) if excused else settings.error_ttl

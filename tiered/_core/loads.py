"""The loaders that the current thread or task is inside, and what each has read.

Whatever a loader reads tells its `Load`: `depends_on` for a thing that is invalidated, `read_as_of`
for an old snapshot, `varies_by` for its caller's context, and `veto` for what cannot be followed.
`reading.storing` decides from these what becomes of the result.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from inspect import isawaitable
from typing import Any, Self

from tiered._base.runtime import Job
from tiered._core import inputs
from tiered._core.flights import Flight
from tiered._core.space import Space
from tiered._core.spaces import Spaces
from tiered._core.stats import NotStored
from tiered._core.transactions import Transaction

# The innermost scope. A local hit looks at nothing else, and takes the fast path with None.
LOADING: ContextVar["Load | Gate | None"] = ContextVar("tiered.load", default=None)
_NO_VETOES: frozenset[NotStored] = frozenset()
_NO_CONTEXTS: Mapping[str, Callable[[], Any]] = {}


class Gate:
    """A scope that is no loader: a `consistent()` or `bypassed()` block, or a pool's job."""

    __slots__ = ("bypasses", "outer", "over", "passes")

    def __init__(self, outer: "Load | Gate | None" = None, bypasses: Spaces | None = None) -> None:
        self.outer = outer
        self.bypasses = bypasses
        # The `NodeHealth` of each node whose local hits may take the fast path all the same.
        self.passes: Collection[object] = ()
        self.over = False


class Load(Job):
    """One call of a loader. What it is told holds for the loads around it too."""

    __slots__ = (
        "_token",
        "as_of",
        "caller",
        "contexts",
        "doubts",
        "flight",
        "fresh",
        "inputs",
        "outer",
        "over",
        "reads_latest",
        "space",
        "spaces",
        "texts",
        "used",
        "vetoes",
    )
    passes = ()

    def __init__(
        self,
        function: Callable[[], Any],
        spaces: Spaces,
        space: Space,
        texts: Collection[str],
        flight: Flight | None,
        fresh: bool,
    ) -> None:
        self.function = function
        self.spaces = spaces
        self.space = space
        self.texts = texts
        self.flight = flight
        # The caller refuses stale values, so the reads inside the loader do too.
        self.fresh = fresh
        self.over: bool = False
        # A task that a loader started may outlive it.
        self.outer: Load | Gate | None = LOADING.get() and next(scopes(), None)
        # The context variables as they were before the loader could set any.
        self.caller = copy_context()
        self.contexts = _NO_CONTEXTS
        self.inputs: inputs.Groups = {}
        self.vetoes = _NO_VETOES
        self.as_of: int | None = None
        self.reads_latest = False
        self.doubts: tuple[Callable[[], bool], ...] = ()
        # What it has read from, on whichever thread: transactions, and an integration's sessions.
        self.used: set[object] = set()

    def depends_on(self, tags: Iterable[str], group: str | None = None) -> None:
        """`group` is a tag that is invalidated whenever one of them is, and stands for too many.

        The loads around it inherit these when it ends.
        """
        inputs.add(self.inputs, tags, group)

    def read_as_of(self, tick: int) -> None:
        """It is not stored if its key or an input was invalidated after that tick."""
        for load in running(self):
            if load.spaces is self.spaces:
                load.as_of = tick if load.as_of is None else min(load.as_of, tick)

    def veto(self, reason: NotStored) -> None:
        for load in running(self):
            load.vetoes |= {reason}

    def veto_if(self, is_outdated: Callable[[], bool]) -> None:
        """`is_outdated` is called once the loader has ended and the node has read the log."""
        for load in running(self):
            load.doubts += (is_outdated,)

    def has_read(self) -> bool:
        """Whether it was told of anything that may keep its results from being stored."""
        return bool(
            self.inputs or self.used or self.vetoes or self.doubts or self.as_of is not None
        )

    def transactions(self) -> list[Transaction]:
        used = (each for each in tuple(self.used) if isinstance(each, Transaction))
        return [each for each in used if each.spaces is self.spaces]

    def __await__(self) -> Any:
        """Hands itself to `drive`, as a `Job` does, without a generator's frame."""
        return iter((self,))

    async def run(self) -> None:
        """In an async call."""
        with self:
            result = self.function()
            self.result = await result if isawaitable(result) else result

    def __enter__(self) -> Self:
        self._token = LOADING.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.error, self.over = error, True
        try:  # noqa: SIM105 - suppress() would add a twentieth to a local miss.
            LOADING.reset(self._token)
        except ValueError:  # The collector closed this flow, in another context.
            pass
        return True

    def forget(self) -> None:
        """Let go of what a context that outlives the load would keep alive."""
        self.result = self.error = self.function = self.caller = None  # type: ignore[assignment]
        self.texts, self.flight = (), None


def scopes(start: Load | None = None) -> Iterator[Load | Gate]:
    """Those that have not ended, from the innermost outward."""
    scope = start or LOADING.get()
    while scope is not None:
        if not scope.over:
            yield scope
        scope = scope.outer


def running(start: Load | None = None) -> Iterator[Load]:
    return (each for each in scopes(start) if isinstance(each, Load))


def depends_on(spaces: Spaces, tags: Iterable[str]) -> None:
    """For the innermost of that node's loads."""
    if load := next((each for each in running() if each.spaces is spaces), None):
        load.depends_on(tags)


def veto(reason: NotStored) -> None:
    if load := next(running(), None):
        load.veto(reason)


def cannot_follow() -> None:
    """The caller has read something whose changes no invalidation will tell its loaders of."""
    if any(each.space.settings.follow_reads for each in running()):
        veto("unstorable_input")


def varies_by(label: str, getter: Callable[[], Any]) -> None:
    """The caller has read this context."""
    for load in running():
        if label not in load.contexts:
            load.contexts = {**load.contexts, label: getter}


def is_bypassed(spaces: Spaces) -> bool:
    return any(type(each) is Gate and each.bypasses is spaces for each in scopes())


def may_be_awaited() -> bool:
    """Whether another loader may be waiting for one that the caller is inside."""
    return any(not load.space.outermost for load in running())

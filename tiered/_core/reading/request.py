"""A read: the `Query` that its caller makes, and the `Request` for what is no plain hit."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal

import msgspec

from tiered._base.budget import Budget
from tiered._base.runtime import Runtime
from tiered._core import context, loads, stats
from tiered._core.flights import Flight
from tiered._core.leases import Lease
from tiered._core.local.entry import STAND_IN, Entry
from tiered._core.reading.freshness import ANY, Mode
from tiered._core.space import OWN_TTL, Space
from tiered._core.spaces import Spaces
from tiered._core.targets import input_tag
from tiered._core.transactions import Transaction
from tiered._values.coder import Raised

Source = Literal["local", "redis", "origin", "bloom", "fallback"]

_NO_KEYS: frozenset[str] = frozenset()


class Query(msgspec.Struct, eq=False):
    """What a caller asks for. Its dicts are indexed by each key's text."""

    keys: dict[str, Any]
    aliases: dict[str, Hashable]
    loader: Callable[..., Any] | None
    mode: Mode = ANY
    # The loader takes the list of missing keys and returns a mapping, instead of taking nothing.
    batch: bool = False
    # The tags that are known before the load.
    tags: dict[str, tuple[str, ...]] = {}
    unless: Callable[[Any], object] | None = None
    ttl: Any = OWN_TTL
    # The answer for a key that nothing has, and for one that Redis could not be asked for.
    default: Any = None
    if_unsure: Any = None
    # The caller runs the load itself: see `PausedRead`.
    paused: bool = False
    # See `context.suffix_for`. None until it has been asked for.
    suffix: str | None = None
    # Whether its aliases are those of a namespace that varies.
    varies: bool = False

    def turn_to(self, namespace: str, text: str, suffix: str) -> str:
        """Read a variant of the key instead. Returns its text."""
        variant, tags = text + suffix, self.tags.get(text, ())
        self.keys[variant] = self.keys.pop(text)
        self.aliases[variant] = context.alias_in(suffix, self.aliases[text])
        if suffix:
            own = input_tag(namespace, context.plain(text))
            self.tags[variant] = tags if own in tags else (*tags, own)
        return variant

    def depends_on_own_keys(self, namespace: str) -> bool:
        """Whether an entry has another key of its namespace as an input, as a variant does."""
        begins = input_tag(namespace, "")
        return any(tag.startswith(begins) for tags in self.tags.values() for tag in tags)

    def result(self, value: Any) -> Any:
        """For one key. An absent that was an error is raised only to a caller with a loader."""
        if type(value) is not Raised:
            return value
        if self.loader:
            raise value.error()
        return None


class Answer(msgspec.Struct, gc=False):
    value: Any
    # Its place in `Counters.reads`.
    how: int = stats.MISS
    source: Source | None = None
    born: float = math.inf
    stale: bool = False
    # The entry that the value was copied from. None for a counter or a value just loaded.
    entry: Entry | None = None
    context: str = ""


class Request(Budget):
    """A read goes in rounds. A key that has no answer after one starts over."""

    __slots__ = (
        "answers",
        "cut_off",
        "deferred",
        "due",
        "flight",
        "is_input",
        "joined_at",
        "lease",
        "query",
        "seen",
        "space",
        "spaces",
        "stand_ins",
        "strained",
        "transactions",
        "trusted",
    )

    def __init__(
        self, runtime: Runtime, timeout: float, spaces: Spaces, space: Space, query: Query
    ) -> None:
        self.runtime = runtime
        self.timeout = self.left = timeout
        self.spaces = spaces
        self.space = space
        self.query = query
        self.answers: dict[str, Answer] = {}
        # Whether it is made inside a loader.
        self.is_input = False
        # Whether the node knew of all invalidations older than the window when the call began.
        self.trusted = True
        self.transactions: Sequence[Transaction] = ()
        # For this round: the local entries that could not answer, and the possible stand-ins.
        self.seen: dict[str, Entry] = {}
        self.stand_ins: dict[str, tuple[Entry, Source]] = {}
        # The flight and lease that it leads, and the tick at which it first joined another flight.
        self.flight: Flight | None = None
        self.lease: Lease | None = None
        self.joined_at = math.inf
        # Whether Redis failed this call, so that the outage limits apply; and the keys that skip
        # Redis.
        self.strained = False
        self.cut_off: frozenset[str] | set[str] = _NO_KEYS
        # The keys to reload in the background once the call has its answers.
        self.due: list[str] = []
        # With `soft_timeout`: the keys whose stand-ins answer unless a reload is quick. None once
        # it has waited for one.
        self.deferred: list[str] | None = []

    def answer_from(self, text: str, entry: Entry, source: Source, how: int, value: Any) -> None:
        stale = how == stats.STALE_SERVED or entry.generation is STAND_IN
        self.answers[text] = Answer(value, how, source, entry.born, stale, entry, entry.context)
        if self.is_input and entry.tags:
            self.inherit(entry.tags.names)

    def answer_stale(self, text: str) -> bool:
        """Let the stand-in answer, if there is one."""
        if text not in self.stand_ins:
            return False
        entry, source = self.stand_ins[text]
        self.answer_from(text, entry, source, stats.STALE_SERVED, entry.copy())
        return True

    def inherit(self, tags: Iterable[str], *, storable: bool = True) -> None:
        """Pass its answer's inputs on to the loader that made this read."""
        if self.is_input:
            loads.depends_on(self.spaces, tags)
            if not storable:
                loads.veto("unstorable_input")

    def variant_for(self, text: str, entry: Entry) -> str | None:
        """For an entry that has a context: the text itself if the caller is in that context.

        Otherwise the request turns to the caller's own variant. None if this node cannot tell.
        """
        suffix = context.current(self.spaces, entry.context)
        if suffix == entry.context:
            return text
        return suffix and self.query.turn_to(self.space.name, text, suffix)

    def result(self) -> Any:
        """As `Reader.get` returns it."""
        if self.query.batch:
            return {context.plain(text): answer.value for text, answer in self.answers.items()}
        return self.query.result(self.answers.popitem()[1].value)

    def start_over(self) -> list[str]:
        """Begin another round. Returns the keys that have no answer."""
        self.seen, self.stand_ins = {}, {}
        return [text for text in self.query.keys if text not in self.answers]

    def lose_redis(self, text: str) -> None:
        if isinstance(self.cut_off, frozenset):
            self.cut_off = set()
        self.cut_off.add(text)

    def tags_of(self, text: str) -> tuple[str, ...]:
        """Those known before the load, and those of the key's old value."""
        entry = self.stand_ins[text][0] if text in self.stand_ins else self.seen.get(text)
        return (*self.query.tags.get(text, ()), *(entry.tags.names if entry and entry.tags else ()))

    def context_of(self, text: str) -> str:
        """That of the key's old value."""
        found = self.answers.get(text) or self.stand_ins.get(text, (None,))[0]
        return found.context if found else ""

    def writing(self) -> bool:
        return any(each.writing for each in self.transactions)

    def touched(self, text: str, tags: tuple[str, ...]) -> bool:
        return any(each.touched(self.space.name, text, tags) for each in self.transactions)

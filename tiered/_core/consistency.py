"""Blocks whose reads reflect every invalidation that was delivered before the block began.

A block's first read asks Redis for the end of the log. So that a local hit can be that read, and
yet looks at one context variable only, a block leaves `_GATE` where a hit looks for a loader.
"""

from contextvars import ContextVar

from tiered._base import forks
from tiered._base.budget import Budget, NoReply
from tiered._base.runtime import Signal
from tiered._core.coherence.log import Log
from tiered._core.health import NodeHealth
from tiered._core.loads import LOADING, Gate, scopes
from tiered._core.pulse import Pulse
from tiered._core.remote import Remote
from tiered._core.spaces import Spaces

BLOCK: ContextVar["Block | None"] = ContextVar("tiered.block", default=None)

# A sentinel that turns the fast path off until the block has checked the log.
_GATE = Gate()
_GATE.over = True
# Those of the nodes whose threads have started. Any other node reads the log at its first use.
RUNNING: set["LogCheck"] = set()


class LogCheck:
    """Brings one node up to the end of the log."""

    def __init__(
        self, spaces: Spaces, remote: Remote, log: Log, health: NodeHealth, pulse: Pulse
    ) -> None:
        self.spaces = spaces
        self._remote = remote
        self._log = log
        self.health = health
        self._pulse = pulse

    async def now(self, budget: Budget) -> bool:
        """In one round trip of the caller's own. All that is unusual is left to the heartbeat."""
        forks.check()
        health = self.health
        try:
            if health.is_trusted() and await self.by_reading(budget):
                return True
        except NoReply as error:
            health.fail(error)
            return False
        health.check_open()
        return await self._pulse.catch_up(budget)

    async def by_reading(self, budget: Budget) -> bool:
        """Whether it got there with plain reads, which Redis answers even while it holds writes."""
        log, store, asked = self._log, self._remote.store, self._log.cursor
        head, messages = await store.news(budget, asked)
        # A new connection may lead to a server that was rolled back since the last heartbeat.
        if store.counters.opened != self._pulse.checked or not asked.epoch:
            return False
        if head.epoch != asked.epoch or head.position <= asked.position:
            return head == asked
        log.hear(messages)
        return log.cursor.epoch == head.epoch and log.cursor.position >= head.position

    async def once(self, budget: Budget, blocks: list["Block"]) -> bool:
        """For the blocks around a read, innermost first. Tasks that read at once share a check."""
        block = blocks[0]
        if (under_way := block.checking.get(self)) and not budget.runtime.stalls_a_loop():
            await self.spaces.clock.spend(budget, under_way, budget.left / 2)
        if self in block.checked:
            return True
        records = [each.checked for each in blocks]
        done = block.checking[self] = Signal()
        try:
            if reached := await self.now(budget):
                for checked in records:
                    checked.add(self)
                _lift_gate()
            return reached
        finally:
            block.checking.pop(self, None)
            done.fire()


class Block:
    """Making one enters it. With no `check` it covers every node, as a request does."""

    __slots__ = ("check", "checked", "checking", "open", "outer")

    def __init__(self, check: LogCheck | None) -> None:
        self.check = check
        self.open = True
        self.outer: Block | None = _innermost()
        self.checked: set[LogCheck] = set()
        self.checking: dict[LogCheck, Signal] = {}
        BLOCK.set(self)
        _lower_gate()

    def begin_anew(self) -> None:
        """A check that is under way notes its end in the old set, and so does not count."""
        self.checked = set()
        _lower_gate()

    def close(self) -> None:
        """From any context. A task that was started inside is outside from now on."""
        self.open, self.checked = False, set()
        BLOCK.set(_innermost())
        _lift_gate()


def open_blocks(check: LogCheck | None = None) -> list[Block]:
    """All, or those that cover one node, from the innermost outward."""
    blocks, block = [], BLOCK.get()
    while block is not None:
        if block.open and (check is None or block.check in (None, check)):
            blocks.append(block)
        block = block.outer
    return blocks


async def before_read(check: LogCheck, budget: Budget) -> bool:
    """False if the read is inside a block of that node, and Redis gave no answer."""
    if (blocks := open_blocks(check)) and check not in blocks[0].checked:
        return await check.once(budget, blocks)
    _lift_gate()
    return True


def _innermost() -> Block | None:
    block = BLOCK.get()
    while block is not None and not block.open:
        block = block.outer
    return block


def _lower_gate() -> None:
    if (scope := LOADING.get()) is None or scope.passes:
        LOADING.set(_GATE)


def _lift_gate() -> None:
    """Turn the fast path on again, for the nodes that no block and no loader needs it off for."""
    if LOADING.get() and all(type(each) is Gate and not each.bypasses for each in scopes()):
        unchecked, gate = set[LogCheck](), None
        for block in open_blocks():
            unchecked |= ({block.check} if block.check else RUNNING) - block.checked
        if unchecked:
            gate = Gate()
            gate.over, gate.passes = True, {each.health for each in RUNNING - unchecked}
        LOADING.set(gate)

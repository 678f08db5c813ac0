"""The part of the Redis store that writes: a commit as a script's arguments, and its reply."""

import struct
from collections.abc import Sequence
from time import monotonic

from tiered._base.budget import Budget
from tiered._store.events import Change, pack_change
from tiered._store.link.base import Link
from tiered._store.link.protocol import Argument, Command, Words
from tiered._store.link.refusals import LARGE
from tiered._store.redis import scripts
from tiered._store.redis.calls import CrossSlot
from tiered._store.redis.entries import Entries
from tiered._store.writes import NO_ANSWER, Commit, Edit, Outcome, Receipt, Reply, write_on_shards

_HEADER = struct.Struct("<16s8sddddBBBH").pack
_EDIT = struct.Struct("<HBBBQdd").pack
_RECEIPT = struct.Struct("<d8sQB")
_LENGTH = struct.Struct("<I")
# By the byte that a script answers with. If that is odd, an entry comes with it.
_REPLIES = [Reply(outcome, bool(bits & 2)) for outcome in Outcome for bits in range(4)]
# By a receipt's last byte: logged, stale, expired. Its next bit tells that the event is held back.
_FACTS = [(bool(bits & 1), bool(bits & 2), bool(bits & 4)) for bits in range(16)]
_HELD = 8
# The shards' share of a call's time, and of a late write's. Finding a shard dead takes half.
_SHARDS_SHARE = 7 / 8, 2 / 3
# A shard keeps a receipt so many seconds longer, as its clock may be behind. That of a `delete`
# also tells the heartbeat's retry that it has run.
_SKEW, _RETRY_COMES = 1.0, 5.0
# By script, as its digest or its source: how many keys it has on shards. The last is the receipt.
_KEYS_WITH_RECEIPT: dict[Argument, int] = {
    script: count
    for digest, count in ((scripts.EDIT_ON_SHARD, 2), (scripts.WRITE, 6))
    for script in (digest, scripts.SOURCES[digest])
}


class Commits(Entries):
    def __init__(self, link: Link, prefix: str) -> None:
        super().__init__(link, prefix)
        # Whether this node's last event waits to be published.
        self._held = False
        # How far the fastest shard's clock is ahead of the log server's.
        self._ahead = 0.0
        link.while_split = _without_receipt

    async def write(self, budget: Budget, commit: Commit) -> Receipt:
        if not self.sharded:
            try:
                keys, arguments, size = self.request(commit, commit.changes, commit.edits)
                run = self._calls.informed(budget, scripts.WRITE, keys, arguments, size)
                return self._receipt(await run)
            except CrossSlot:  # Refused whole, by a proxy in front of shards.
                self.sharded = True
        return await write_on_shards(self, budget, commit)

    async def log(self, budget: Budget, commit: Commit, logged: Sequence[Change]) -> Receipt:
        keys, arguments, _ = self.request(commit, logged, ())
        return self._receipt(await self._calls.informed(budget, scripts.WRITE, keys, arguments))

    def request(
        self, commit: Commit, changes: Sequence[Change], edits: Sequence[Edit]
    ) -> tuple[list[bytes], list[Argument], int]:
        """The keys and arguments of `write.lua`, and the size of the values among them."""
        keys, size = [*self.log_keys], 0
        if not (self.sharded and commit.late):
            keys.append(self._own + commit.id.hex().encode())
        arguments: list[Argument] = [
            self._channel,
            _header(commit, len(changes), self.link.sharded),
            "\n".join(commit.groups),
            "\n".join(commit.tags),
            *map(pack_change, changes),
        ]
        for edit in edits:
            keys.append(edit.name)
            arguments += _arguments(edit)
            size += len(edit.data)
        return keys, arguments, size

    def _receipt(self, answer: bytes) -> Receipt:
        time, epoch, position, facts = _RECEIPT.unpack_from(answer)
        logged, stale, expired = _FACTS[facts]
        if logged:
            self._held = facts >= _HELD
        return Receipt(epoch, position, time, logged, stale, expired, _replies(answer))

    async def edit(self, budget: Budget, commit: Commit) -> list[Reply]:
        commands = [self._on_its_shard(commit, edit) for edit in commit.edits]
        part, sent = Budget(budget.runtime, budget.timeout), monotonic()
        # A Cluster's shard that holds its writes must leave time for the event.
        part.left = share = budget.left * (_SHARDS_SHARE[commit.late] if self.link.sharded else 1)
        try:
            if len(commands) == 1 and (size := len(commit.edits[0].data)) > LARGE:
                answers = [await self._one(part, commands[0], size)]
            else:
                answers = await self._send(part, commands, alone=True)
        finally:
            budget.left -= share - part.left
        latest, replies = commit.sent + monotonic() - sent, []
        for answer in answers:
            if isinstance(answer, Exception):
                replies.append(NO_ANSWER)
            else:
                if not commit.late:
                    self._ahead = max(self._ahead, _RECEIPT.unpack_from(answer)[0] - latest)
                replies += _replies(answer)
        return replies

    def _on_its_shard(self, commit: Commit, edit: Edit) -> Command:
        keys, id = [edit.name], edit.attempt
        if not commit.late and (edit.verb or edit.terms):  # An invalidation can run twice.
            id = commit.id + edit.change.to_bytes(2)
        if id:
            keys.append(b"%b::{%b}%b" % (self.prefix, edit.name, id.hex().encode()))
        longer = _RETRY_COMES if edit.terms and not edit.verb else _SKEW
        header = _header(commit, 0, True, self._ahead, longer)
        return scripts.call(scripts.EDIT_ON_SHARD, keys, header, *_arguments(edit))


def _header(
    commit: Commit, changes: int, sharded: bool, ahead: float = 0.0, longer: float = 0.0
) -> bytes:
    """`longer`: how long its receipt is kept past the deadline."""
    prompt, deadline, late = commit.prompt + ahead, commit.deadline + ahead, commit.late
    numbers = _HEADER(
        commit.id,
        commit.epoch,
        commit.known,
        commit.now,
        prompt,
        deadline,
        late,
        commit.touches,
        sharded,
        changes,
    )
    return b"%b%d\0" % (numbers, 1 if late else (deadline - commit.sent + longer) * 1000 + 2)


def _without_receipt(words: Words) -> Words:
    """While a slot is being moved, a Cluster refuses a missing key beside another."""
    count = _KEYS_WITH_RECEIPT.get(words[1])
    if not count or words[2] != b"%d" % count:
        return words
    return *words[:2], b"%d" % (count - 1), *words[3 : 2 + count], *words[3 + count :]


def _arguments(edit: Edit) -> tuple[bytes, ...]:
    change, verb, stay, terms = edit.change, edit.verb, edit.milliseconds, edit.terms
    if not terms:
        flags = 16 * edit.spares_durable
        return _EDIT(change, 2, verb, flags, stay, edit.number, edit.own), edit.data
    flags = 1 + 2 * terms.if_absent + 4 * terms.if_live + 8 * terms.seen_live
    numbers = _EDIT(change, 6, verb, flags, stay, edit.number, terms.floor)
    return numbers, edit.data, terms.tags, terms.version, terms.only, terms.seen


def _replies(answer: bytes) -> list[Reply]:
    replies, at = [], _RECEIPT.size
    while at < len(answer):
        reply = _REPLIES[byte := answer[at]]
        at += 1
        if byte & 1:
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(answer, at)[0]
            reply = Reply(reply.outcome, reply.ends_copies, answer[start:at])
        replies.append(reply)
    return replies

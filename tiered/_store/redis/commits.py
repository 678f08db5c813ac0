"""The part of the Redis store that writes: a commit as a script's arguments, and its reply."""

import os
import struct
from collections.abc import Sequence
from time import monotonic
from typing import Any

from tiered._base.budget import Budget
from tiered._store.events import EPOCH_BYTES, Change, as_position, pack_change
from tiered._store.link.protocol import Argument, Command, Link, Words
from tiered._store.link.refusals import LARGE
from tiered._store.redis import scripts
from tiered._store.redis.calls import CrossSlot
from tiered._store.redis.entries import Entries
from tiered._store.writes import Commit, Edit, Outcome, Receipt, Reply, write_on_shards

_HEADER = struct.Struct("<16s8sddddIBHB").pack
_CHANGE = struct.Struct("<BBBBd").pack
_EDIT = struct.Struct("<BHBQdd").pack
# By the byte that a script answers with. If that is odd, an entry comes with it.
_REPLIES = [Reply(outcome, bool(bits & 2)) for outcome in Outcome for bits in range(4)]
# Its entry may have changed.
_NO_ANSWER = Reply(Outcome.UNKNOWN, True)
_LOGGED, _STALE, _EXPIRED, _HELD = 1, 2, 4, 8
# Of a call's time. More than half, which a verdict on a silent shard takes.
_SHARDS_SHARE = 2 / 3
# A shard keeps a receipt so many seconds longer, as its clock may be behind. That of a `delete`
# also tells the heartbeat's retry that it has run.
_SKEW, _RETRY_COMES = 1.0, 5.0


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
                return await self.log(budget, commit, None)
            except CrossSlot:  # Refused whole, by a proxy in front of shards.
                self.sharded = True
        return await write_on_shards(self, budget, commit)

    async def log(self, budget: Budget, commit: Commit, logged: Sequence[Change] | None) -> Receipt:
        """With `logged` None, the same script makes the edits, and so finds what to log."""
        keys, arguments, size = self.request(commit, logged)
        time, outcomes, epoch, position, flags, *entries = await self._calls.informed(
            budget, scripts.WRITE, keys, arguments, largest=size
        )
        if flags & _LOGGED:
            self._held = flags >= _HELD
        facts = bool(flags & _LOGGED), bool(flags & _STALE), bool(flags & _EXPIRED)
        return Receipt(epoch, position, time / 1e6, *facts, _replies(outcomes, entries))

    def request(
        self, commit: Commit, logged: Sequence[Change] | None
    ) -> tuple[list[bytes], list[Argument], int]:
        """The keys and arguments of `write.lua`, and the size of the values among them."""
        keys, edits = [*self.log_keys], list[Argument]()
        edited, judged, size = set(), set(), 0
        if logged is None:
            keys.append(self._own + commit.id.hex().encode())
        for edit in commit.edits:
            edited.add(edit.change)
            if edit.verb or edit.terms:
                judged.add(edit.change)
            if logged is None:
                keys.append(edit.name)
                edits += _arguments(edit)
                size += len(edit.data)
        chosen = None if logged is None else set(map(id, logged))
        arguments = self._epoch_arguments()
        arguments.append(_header(commit, len(commit.changes)))
        arguments += ("\n".join(commit.groups), "\n".join(commit.tags))
        for index, change in enumerate(commit.changes):
            always = index not in edited if chosen is None else id(change) in chosen
            late = change.late and 1 + change.spares_durable
            began = late and as_position(change.latest)
            names = "\n".join(change.names)
            arguments.append(pack_change(change))
            arguments.append(
                _CHANGE(change.kind, always, index in judged, late, began)
                + f"{change.namespace}\0{names}".encode()
            )
        return keys, arguments + edits, size

    async def edit(self, budget: Budget, commit: Commit) -> list[Reply]:
        commands = [self._on_its_shard(commit, edit) for edit in commit.edits]
        part, sent = Budget(budget.runtime, budget.timeout), monotonic()
        # A Cluster's shard that holds its writes must leave time for the event.
        part.left = share = budget.left * (_SHARDS_SHARE if self.link.sharded else 1)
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
                replies.append(_NO_ANSWER)
            else:
                self._ahead = max(self._ahead, 0 if commit.late else answer[0] / 1e6 - latest)
                replies += _replies(answer[1], answer[2:])
        return replies

    def _on_its_shard(self, commit: Commit, edit: Edit) -> Command:
        keys, id = [edit.name], edit.attempt
        if not commit.late and (edit.verb or edit.terms):  # An invalidation can run twice.
            id = commit.id + edit.change.to_bytes(2)
        if id:
            keys.append(b"%b::{%b}%b" % (self.prefix, edit.name, id.hex().encode()))
        header = _header(
            commit, 0, self._ahead, _RETRY_COMES if edit.terms and not edit.verb else _SKEW
        )
        return scripts.call(scripts.EDIT_ON_SHARD, keys, header, *_arguments(edit))

    def _epoch_arguments(self) -> list[Argument]:
        return [self._channel, os.urandom(EPOCH_BYTES), b"1" if self.link.sharded else b"0"]


def _header(commit: Commit, changes: int, ahead: float = 0, longer: float = 0) -> bytes:
    """`longer`: how long its receipt is kept past the deadline."""
    kept = 1 if commit.late else int((commit.deadline - commit.sent + ahead + longer) * 1000) + 2
    times = commit.now, commit.prompt + ahead, commit.deadline + ahead
    flags = commit.late, changes, commit.touches
    return _HEADER(commit.id, commit.epoch, commit.known, *times, kept, *flags)


def _without_receipt(words: Words) -> Words:
    """While a slot is being moved, a Cluster refuses a missing key beside another."""
    is_edit = words[1] in (scripts.EDIT_ON_SHARD, scripts.SOURCES[scripts.EDIT_ON_SHARD])
    return (*words[:2], 1, words[3], *words[5:]) if is_edit and words[2] == 2 else words


def _arguments(edit: Edit) -> tuple[bytes, ...]:
    if not (terms := edit.terms):
        return _EDIT(
            edit.verb,
            edit.change,
            16 * edit.spares_durable,
            edit.milliseconds,
            edit.number,
            edit.own,
        ), edit.data
    flags = 1 + 2 * terms.if_absent + 4 * terms.if_live + 8 * terms.seen_live
    numbers = _EDIT(edit.verb, edit.change, flags, edit.milliseconds, edit.number, terms.floor)
    return numbers, edit.data, terms.tags, terms.version, terms.only, terms.seen


def _replies(outcomes: bytes, entries: list[Any]) -> list[Reply]:
    if not entries:
        return [_REPLIES[byte] for byte in outcomes]
    found = iter(entries)
    return [
        Reply(_REPLIES[byte].outcome, bool(byte & 2), next(found)) if byte & 1 else _REPLIES[byte]
        for byte in outcomes
    ]

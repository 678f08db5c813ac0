"""The engine with one mechanism taken out, to show that the simulation would notice."""

from collections.abc import Callable
from contextlib import nullcontext
from math import inf
from typing import NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from tiered._engine.coherence.follower import Follower
from tiered._engine.coherence.keeper import Keeper
from tiered._engine.coherence.marks import Floors, History
from tiered._engine.coherence.outbox import Outbox
from tiered._engine.flows import ask, load
from tiered._engine.guard.guard import BloomGuard
from tiered._engine.guard.replica import Replica
from tiered._engine.loading.limits import Limits, Pace
from tiered._engine.node import Node
from tiered._engine.space import Space
from tiered._shared import record
from tiered._shared.memory import MemoryStore
from tiered._shared.protocol import Action


def _answers(value):
    return lambda real: lambda *arguments, **options: value


def _fills_land_anyway(real):
    def swap(store, swap):
        if swap.action is Action.PUT and record.unpack(swap.data).kind != record.LEASE:
            swap = swap._replace(stamp=(store._get(swap.name) or b"")[: record.STAMP_BYTES])
        return real(store, swap)

    return swap


def _trust_never_lapses(real):
    return lambda node, sent, **options: real(node, inf, **options)


def _every_epoch_counts(real):
    def sort(request, reading, wants, found, records):
        epoch = reading.floors.epoch
        records = [each and replace(each, epoch=epoch) for each in records]
        return real(request, reading, wants, found, records)

    return sort


def _leases_look_lapsed(real):
    return lambda raw: (found := real(raw)) and replace(found, leased_until=0.0)


def _all_are_checked(real):
    return property(lambda keeper: keeper._node.store.opened, lambda keeper, opened: None)


def _snapshots_are_stored(real):
    async def committed(request, parcels, *others):
        return [] if request.writing() else parcels

    return committed


def _admits_all(real):
    return lambda limits, thread, cut_off: limits._take(thread) or True


def _drafts_miss_changes(real):
    def changed(guard, change, position):
        draft, guard.draft = guard.draft, None
        real(guard, change, position)
        guard.draft = draft

    return changed


class Mutation(NamedTuple):
    owner: object
    attribute: str
    # From the real thing to its replacement.
    change: Callable
    # The rules of which it breaks one, and the faults of which a plan needs one to show that.
    breaks: str
    needs: str = ""


_ROLLBACKS = "restart failover"
_SILENCE = "pause partition"
_LOST_LOG = "flush evict_log restart"
MUTATIONS = {
    "lease-fence": Mutation(MemoryStore, "_swap", _fills_land_anyway, "1 3"),
    "flight-revocation": Mutation(Space, "revoke", _answers(None), "1 3"),
    "trust-deadline": Mutation(Node, "trust", _trust_never_lapses, "2", _SILENCE),
    "epoch-check": Mutation(ask, "_sort", _every_epoch_counts, "1 2 3", _ROLLBACKS),
    "lease-mutex": Mutation(ask, "unpack", _leases_look_lapsed, "4"),
    "connection-check": Mutation(Keeper, "checked", _all_are_checked, "1 2 3", _ROLLBACKS),
    "rollback-check": Mutation(Follower, "_rolled_back", _answers(True), "1 3 6", _ROLLBACKS),
    "doubt": Mutation(Space, "doubt", _answers(None), "2", _LOST_LOG),
    "floors": Mutation(Floors, "note", _answers(None), "1 3"),
    "late-tags": Mutation(History, "tags_changed", _answers(False), "1 3"),
    "pending-bypass": Mutation(Outbox, "blocking", _answers(None), "1", "lossy slow dead_shard"),
    "resending": Mutation(Outbox, "queue_recent", _answers(None), "6", _ROLLBACKS),
    "snapshot-check": Mutation(load, "_committed", _snapshots_are_stored, "1 3"),
    "origin-limits": Mutation(Limits, "_admit", _admits_all, "5"),
    "outage-pace": Mutation(Pace, "allows", _answers(True), "5", "refuse"),
    "permit-return": Mutation(Limits, "leave", _answers(None), "rest"),
    "filter-additions": Mutation(Replica, "add", _answers(None), "7"),
    "filter-drafts": Mutation(BloomGuard, "changed", _drafts_miss_changes, "7"),
}


def mutated(name):
    if name is None:
        return nullcontext()
    owner, attribute, change, *_ = MUTATIONS[name]
    return patch.object(owner, attribute, change(getattr(owner, attribute, None)), create=True)

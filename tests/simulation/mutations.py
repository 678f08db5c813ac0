"""The engine with one mechanism taken out, to show that the simulation would notice."""

from collections.abc import Callable
from contextlib import nullcontext
from math import inf
from typing import NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from tiered._core import context, loads
from tiered._core.coherence import log
from tiered._core.coherence.floors import Floors
from tiered._core.coherence.log import Log
from tiered._core.coherence.witness import Witness
from tiered._core.coherence.write_queue import WriteQueue
from tiered._core.flights import Flights
from tiered._core.health import NodeHealth
from tiered._core.history import History
from tiered._core.local.tags import TagIndex
from tiered._core.local.tier import LocalTier
from tiered._core.pulse import Pulse
from tiered._core.reading import judge
from tiered._core.reading.limits import Pace, Permits
from tiered._core.reading.request import Request
from tiered._core.reading.storing import Storer
from tiered._guard.replica import Replica
from tiered._guard.replicas import Replicas
from tiered._store import record
from tiered._store.events import Change
from tiered._store.floors import Floor
from tiered._store.memory import edits
from tiered._store.memory.store import MemoryStore
from tiered._store.protocol import Action

from .server import Server


def _answers(value):
    return lambda real: lambda *arguments, **options: value


def _fills_land_anyway(real):
    def swap(store, swap):
        if swap.action is Action.PUT and record.unpack(swap.data).kind:
            swap = swap._replace(stamp=(store._get(swap.name) or b"")[: record.STAMP_BYTES])
        return real(store, swap)

    return swap


def _trust_never_lapses(real):
    return lambda node, sent, **options: real(node, inf, **options)


def _every_epoch_counts(real):
    return lambda floors, epoch, position, unvouched=False: True


def _leases_look_lapsed(real):
    return lambda raw, **how: (each := real(raw, **how)) and replace(each, leased_until=0.0)


class _Any:
    def __ne__(self, other):
        return False


def _all_are_checked(real):
    return property(lambda pulse: _Any(), lambda pulse, opened: None)


def _snapshots_are_stored(real):
    async def uncommitted(storer, request, results):
        return list(results.parcels) if request.writing() else []

    return uncommitted


def _admits_all(real):
    return lambda limits, thread, cut_off: limits._take(thread) or True


def _drafts_miss_changes(real):
    def changed(replicas, change, position):
        draft, replicas.draft = replicas.draft, None
        real(replicas, change, position)
        replicas.draft = draft

    return changed


def _keys_leave_no_floors(real):
    return lambda store, change, position: change.kind and real(store, change, position)


def _inherits_nothing(real):
    return lambda request, text, entry, *others: real(
        request, text, replace(entry, tags=None), *others
    )


def _began_before_all(real):
    return property(lambda request: -1, lambda request, tick: None)


def _drops_spare_nothing(real):
    return lambda call, edit, entry, old, live: real(call, edit, entry, None, live)


def _all_need_a_witness(real):
    def keeps(floors, space, text, entry):
        return floors.admits(entry.epoch, entry.position) and real(floors, space, text, entry)

    return keeps


def _is_never_late(real):
    return lambda floor, change, position: Floor(position, position)


def _does_nothing(real):
    async def nothing(*arguments, **options):
        return None

    return nothing


def _never(real):
    return property(lambda self: False)


class Mutation(NamedTuple):
    owner: object
    attribute: str
    # From the real thing to its replacement.
    change: Callable
    # The rules of which it breaks one, and the faults of which a plan needs one to show that.
    breaks: str
    needs: str = ""
    shrinks: str = ""
    spaces: int = 1

    def suits(self, plan):
        return (
            bool(plan.roles) == ("12" in self.breaks)
            and (not self.needs or {*self.needs.split()} & {*plan.faults})
            and len(plan.spaces) >= self.spaces
            and (not self.shrinks or self.shrinks in plan.shrunk)
            and ("7" not in self.breaks or plan.filtered)
        )


_ROLLBACKS = "restart failover"
_SILENCE = "pause partition"
_QUEUEING = "refuse partition"
_LOST_LOG = "flush evict_log restart"
MUTATIONS = {
    "lease-fence": Mutation(MemoryStore, "_swap", _fills_land_anyway, "1 3"),
    "set-fence": Mutation(
        WriteQueue, "overtake", _answers(None), "1 12", "lossy slow freeze hold_writes"
    ),
    "flight-revocation": Mutation(Flights, "revoke", _answers(None), "1 3"),
    "trust-deadline": Mutation(NodeHealth, "trust", _trust_never_lapses, "2", _SILENCE),
    "epoch-check": Mutation(Floors, "admits", _every_epoch_counts, "1 2 3", _ROLLBACKS),
    "lease-mutex": Mutation(judge, "unpack", _leases_look_lapsed, "4"),
    "connection-check": Mutation(Pulse, "checked", _all_are_checked, "1 2 3", _ROLLBACKS),
    "rollback-check": Mutation(Log, "_rolled_back", _answers(True), "1 3 6", _ROLLBACKS),
    "doubt": Mutation(LocalTier, "end_generation", _answers(None), "2", _LOST_LOG),
    "floors": Mutation(Floors, "note", _answers(None), "1 3"),
    "late-tags": Mutation(History, "tags_changed", _answers(False), "1 3"),
    "pending-bypass": Mutation(
        WriteQueue, "blocking", _answers(None), "1", "lossy slow dead_shard"
    ),
    "resending": Mutation(WriteQueue, "send_again", _answers(None), "6", _ROLLBACKS),
    "witness-resending": Mutation(log, "changes_in", _answers([]), "1 2 3 6", _ROLLBACKS),
    "overtaken-results": Mutation(Request, "joined_at", _began_before_all, "1 3 10"),
    "snapshot-check": Mutation(Storer, "_uncommitted", _snapshots_are_stored, "1 3"),
    "origin-limits": Mutation(Permits, "_admit", _admits_all, "5"),
    "outage-pace": Mutation(Pace, "allows", _answers(True), "5", "refuse"),
    "permit-return": Mutation(Permits, "leave", _answers(None), "rest"),
    "late-drops-spare": Mutation(edits, "_drop", _drops_spare_nothing, "12", _QUEUEING),
    "late-tags-spare": Mutation(Floor, "raised", _is_never_late, "12", _QUEUEING),
    "receipts": Mutation(Server, "_receipt", _answers(None), "12", "twice"),
    "durable-values": Mutation(Floors, "keeps", _all_need_a_witness, "12", "restart failover"),
    "shard-mending": Mutation(Witness, "mend", _does_nothing, "1 2 3", "shard_rollback"),
    "overflow-spares": Mutation(Change, "spares_durable", _never, "12", _QUEUEING, "MAX_TARGETS"),
    "inputs": Mutation(loads, "depends_on", _answers(None), "10", spaces=2),
    "deep-inputs": Mutation(Request, "answer_from", _inherits_nothing, "10", spaces=3),
    "input-floors": Mutation(MemoryStore, "_raise_floors", _keys_leave_no_floors, "1 2 3 10"),
    "input-cells": Mutation(TagIndex, "invalidate", _answers(None), "10", spaces=2),
    "stand-in-inputs": Mutation(loads, "veto", _answers(None), "10", spaces=2),
    "contexts": Mutation(loads, "varies_by", _answers(None), "8", spaces=2),
    "variants": Mutation(context, "suffix_for", _answers(""), "8"),
    "filter-additions": Mutation(Replica, "add", _answers(None), "7"),
    "filter-drafts": Mutation(Replicas, "absorb", _drafts_miss_changes, "7"),
}


def mutated(name):
    if name is None:
        return nullcontext()
    owner, attribute, change, *_ = MUTATIONS[name]
    return patch.object(owner, attribute, change(getattr(owner, attribute, None)), create=True)

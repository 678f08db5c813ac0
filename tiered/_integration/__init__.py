"""The one interface through which `contrib` reaches the engine, beside the public calls.

Node          A cache's node: its health and counts, and its invalidations.
ReadHooks     What a node asks of an integration that knows where loaders get their data.
Load          One call of a loader, to be told what it has read.
Transaction   Holds invalidations back until a database commits.
Observer      Hears a node's events and heartbeats.
KeyValues     A namespace that behaves like plain Redis, for frameworks' cache backends.
CallerLoads   A namespace whose callers run each load themselves, as a page's render is run.
"""

from tiered._core.frameworks import follow_requests
from tiered._core.hooks import Observer, ReadHooks
from tiered._core.local.tier import MISS
from tiered._core.space import Update
from tiered._core.targets import ORIGIN
from tiered._core.transactions import FINDERS
from tiered._integration.caller_loads import CallerLoads, CallerRead
from tiered._integration.node import Load, Node, Transaction, pack_targets, unpack_targets
from tiered._integration.values import Frozen, KeyValues, is_session, session_key
from tiered._store.events import EVERY_TAG, Change, Kind, Target
from tiered._store.link import deployment

__all__ = [
    "EVERY_TAG",
    "FINDERS",
    "MISS",
    "ORIGIN",
    "CallerLoads",
    "CallerRead",
    "Change",
    "Frozen",
    "KeyValues",
    "Kind",
    "Load",
    "Node",
    "Observer",
    "ReadHooks",
    "Target",
    "Transaction",
    "Update",
    "deployment",
    "follow_requests",
    "is_session",
    "pack_targets",
    "session_key",
    "unpack_targets",
]

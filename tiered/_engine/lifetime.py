"""Forks and exits, handled for every node with no hook from the user."""

import atexit
import os
import threading
import weakref

from tiered._base.runtime import BLOCKING, Signal, drive
from tiered._engine.node import Node

_NODES: weakref.WeakSet[Node] = weakref.WeakSet()
_REGISTRY = threading.RLock()
_LOCKED: list[Node] = []


def manage(node: Node, owner: object) -> None:
    """Look after the node, and close it once `owner` is unreachable."""
    with _REGISTRY:
        _NODES.add(node)
    weakref.finalize(owner, _abandon, weakref.ref(node)).atexit = False


def live_nodes() -> list[Node]:
    with _REGISTRY:
        return [node for node in _NODES if not node.closed]


def _abandon(reference: weakref.ref[Node]) -> None:
    # Runs inside the garbage collector, so takes no lock.
    if node := reference():
        node.abandoned = True
        node.keeper.nudge(even_in_outage=True)


def _before_fork() -> None:
    # A child must not inherit a tier that another thread was half-way through changing.
    _REGISTRY.acquire()
    _LOCKED.extend(live_nodes())
    for node in _LOCKED:
        node.lock.acquire()


def _after_fork(*, child: bool = False) -> None:
    while _LOCKED:
        node = _LOCKED.pop()
        if child:
            node.after_fork()
        node.lock.release()
    _REGISTRY.release()


@atexit.register
def _deliver_at_exit() -> None:
    """One bounded attempt. The nodes stay open, since later exit handlers may use them."""
    for node in live_nodes():
        if node.outbox.outstanding:
            drive(node.outbox.flush(BLOCKING))
            node.outbox.alert("were undelivered when the process ended")
        for _ in range(50):  # The hook's thread is a daemon: give it a moment for the last events.
            if node.alerts.worker.running:
                drive(BLOCKING.wait(Signal(), 0.005))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork,
        after_in_child=lambda: _after_fork(child=True),
    )

"""Forks and exits, handled for every node with no hook from the user."""

import atexit
import os
import sys
import threading
import time
import weakref

from tiered._base.runtime import BLOCKING, drive
from tiered._engine.node import Node

_NODES: weakref.WeakSet[Node] = weakref.WeakSet()
_REGISTRY = threading.RLock()
_LOCKED: list[Node] = []
# In a child: each node's tick at the fork. Until it moves, what the node owes is the parent's.
_FORKED_AT: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()
# How long an exit waits for the `on_event` hooks to hear the last events.
_HOOK_PATIENCE = 1.0
# The processes that `_leave` has been arranged for, and has run in.
_arranged_in = _left_in = 0


def manage(node: Node, owner: object) -> None:
    """Look after the node, and close it once `owner` is unreachable."""
    with _REGISTRY:
        _NODES.add(node)
        _arrange_for_multiprocessing()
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
            _FORKED_AT[node] = node.history.tick
        node.lock.release()
    if child:
        _arrange_for_multiprocessing()
    _REGISTRY.release()


def _arrange_for_multiprocessing() -> None:
    """Its workers end with `os._exit`, after its own finalizers and no `atexit` handler."""
    global _arranged_in
    util = sys.modules.get("multiprocessing.util")
    if util is None or _arranged_in == os.getpid():
        return
    _arranged_in = os.getpid()

    def arrange(_: object = None) -> None:
        if util.process.parent_process():
            util.Finalize(None, _leave, exitpriority=0)

    arrange()
    # A worker that has only just been forked is about to forget its finalizers.
    util.register_after_fork(_NODES, arrange)


@atexit.register
def _leave() -> None:
    """One bounded attempt. The nodes stay open, since later exit handlers may use them."""
    global _left_in
    if _left_in == os.getpid():
        return
    _left_in = os.getpid()
    with _REGISTRY:
        nodes = list(_NODES)
    unresponsive: set[str] = set()
    for node in nodes:
        if node.outbox.outstanding and (node.started or _FORKED_AT.get(node) != node.history.tick):
            _deliver(node, unresponsive)
        node.alerts.worker.drain()
    # By thread, since a node that was closed may be gone before its hook has heard of that.
    deadline = time.monotonic() + _HOOK_PATIENCE
    for thread in threading.enumerate():
        if thread.name == "tiered-events" and thread.is_alive():
            thread.join(deadline - time.monotonic())


def _deliver(node: Node, unresponsive: set[str]) -> None:
    """A server that keeps one node waiting is not asked by the others."""
    url, timeout = node.settings.url, node.settings.redis_timeout
    began = time.monotonic()
    if url in unresponsive:
        node.outbox.queue_repeats(everything=True)
    elif not node.closed:
        drive(node.retries.flush(BLOCKING))
    elif node.started:  # Its `aclose` was cancelled, say, and the keeper is making the attempt.
        drive(BLOCKING.wait(node.keeper.stopped, 2 * timeout))
    if node.outbox.pending and time.monotonic() - began > timeout / 2:
        unresponsive.add(url)
    if not node.closed:
        node.retries.alert("when the process ended")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork,
        after_in_child=lambda: _after_fork(child=True),
    )

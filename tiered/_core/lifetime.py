"""Forks and exits, handled for every node with no hook from the user."""

import atexit
import os
import sys
import threading
import time
import weakref

from tiered._base import forks
from tiered._base.budget import NoReply
from tiered._base.runtime import BLOCKING, drive
from tiered._core.node import Node

_NODES: weakref.WeakSet[Node] = weakref.WeakSet()
_REGISTRY = threading.RLock()
_LOCKED: list[Node] = []
# In a child: each node's tick at the fork. Until the tick moves, its pending writes are the
# parent's.
_FORKED_AT: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()
# How long an exit waits for the `on_event` hooks to hear the last events.
_HOOK_PATIENCE = 1.0
# The processes that `_leave` has been arranged for, and has run in.
_arranged_in = _left_in = 0


def manage(node: Node, owner: object) -> None:
    """Look after the node, and close it once `owner` is unreachable."""
    forks.check()
    with _REGISTRY:
        _NODES.add(node)
        _arrange_for_pools()
    weakref.finalize(owner, _abandon, weakref.ref(node)).atexit = False


def live_nodes() -> list[Node]:
    forks.check()
    with _REGISTRY:
        return [node for node in _NODES if not node.health.closed]


def _abandon(reference: weakref.ref[Node]) -> None:
    if node := reference():
        node.heartbeat.abandon()


def _before_fork() -> None:
    # A child must not inherit a tier that another thread was half-way through changing.
    forks.check()
    _REGISTRY.acquire()
    _LOCKED.extend(live_nodes())
    for node in _LOCKED:
        node.spaces.lock.acquire()


def _in_parent() -> None:
    while _LOCKED:
        _LOCKED.pop().spaces.lock.release()
    _REGISTRY.release()


def _in_child(prepared: bool) -> None:
    forks.reset(_REGISTRY)
    _LOCKED.clear()
    for node in list(_NODES):
        node.after_fork(prepared=prepared)
        _FORKED_AT[node] = node.spaces.history.tick
    _arrange_for_pools()


def _arrange_for_pools() -> None:
    """Workers of Celery and multiprocessing end with `os._exit`, which runs no `atexit` handler."""
    global _arranged_in
    if celery := sys.modules.get("celery.signals"):
        celery.worker_process_shutdown.connect(_leave, weak=False)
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
def _leave(**_: object) -> None:
    """One bounded attempt. The nodes stay open, since later exit handlers may use them."""
    global _left_in
    if _left_in == os.getpid():
        return
    _left_in = os.getpid()
    forks.check()
    with _REGISTRY:
        nodes = list(_NODES)
    unresponsive: set[str] = set()
    for node in nodes:
        if node.queue.outstanding and (
            node.pulse.started or _FORKED_AT.get(node) != node.spaces.history.tick
        ):
            _deliver(node, unresponsive)
        if not (node.health.closed or node.health.down or node.settings.url in unresponsive):
            try:
                for observer in node.observers.all:
                    drive(observer.exiting(node.remote.budget(BLOCKING)))
            except NoReply:
                unresponsive.add(node.settings.url)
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
        node.queue.queue_repeats(everything=True)
    elif not node.health.closed:
        drive(node.retries.flush(BLOCKING))
    elif node.pulse.started:
        # Its `aclose` was cancelled, say, and the heartbeat is making the attempt.
        drive(BLOCKING.wait(node.stopped, 2 * timeout))
    if node.queue.pending and time.monotonic() - began > timeout / 2:
        unresponsive.add(url)
    if not node.health.closed:
        node.retries.alert("when the process ended")


forks.register(_before_fork, _in_parent, _in_child)

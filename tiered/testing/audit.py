"""An audit of every hit in the process, for the length of a test."""

import contextlib
import math
import time
from collections.abc import Iterator

from tiered._core.lifetime import live_nodes
from tiered._fleet import audit
from tiered._fleet.audit import Auditor, FullAudit

_POLL = 0.02


@contextlib.contextmanager
def everywhere() -> Iterator[list[str]]:
    """After the block, the list has a line for each entry that was found stale."""
    full_audit = FullAudit()
    _open(full_audit)
    try:
        yield full_audit.findings
        # Polls are counted, since the test may have frozen the clocks.
        for _ in range(math.ceil(audit.GRACE / _POLL)):
            if not _judge(full_audit, -math.inf):
                break
            time.sleep(_POLL)
        _judge(full_audit, math.inf)
    finally:
        for auditor in list(full_audit.auditors):
            auditor.suspects.clear()
        _open(None)


def _open(full_audit: FullAudit | None) -> None:
    Auditor.full_audit = full_audit
    for node in live_nodes():
        with node.spaces.lock:
            for auditor in node.observers.all:
                for namespace in node.readers if isinstance(auditor, Auditor) else ():
                    auditor.opened(namespace)


def _judge(full_audit: FullAudit, heard_until: float) -> bool:
    """Returns whether suspects are left."""
    auditors = list(full_audit.auditors)
    for auditor in auditors:
        auditor.judge(heard_until)
    return any(auditor.suspects for auditor in auditors)

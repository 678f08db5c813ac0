"""Reads what Redis tells of the log, in which any field may be damaged."""

import re
from typing import Any

from tiered._store.events import POSITIONS_A_SECOND
from tiered._store.protocol import (
    NOWHERE,
    Cursor,
    Era,
    Loss,
    Page,
    Poll,
)

POLL_FIELDS = (b"epoch", b"head", b"mark", b"base", b"alive", b"due", b"shown")


def page_of(reply: Any) -> Page:
    epoch, position, event_id, seconds, microseconds, messages, meta = reply[:7]
    server, start, base, root, prior, withheld, shown, first, old_nodes, turns = reply[7:]
    fields = pairs(meta)
    floors = {
        # A floor that cannot be read may be anywhere up to the head.
        field.removeprefix("floor:"): _position(floor, position)
        for field, floor in fields.items()
        if field.startswith("floor:")
    }
    intact, horizon = _position(fields.get("intact"), base), _position(fields.get("horizon"), 0)
    era = _with_prior(Era(start, base, root, intact, horizon=horizon, withheld=withheld), prior)
    head, time = Cursor(epoch, position, event_id), int(seconds) + int(microseconds) / 1e6
    shown_at = _shown(epoch, shown)[1]
    fleet = shown_at, bool(first), dict(turns), bool(old_nodes)
    return Page(head, time, messages, floors, era, server, *fleet)


def poll_of(reply: Any) -> Poll | None:
    try:
        epoch, position, event_id, base, alive, due, shown = reply
        head, due = Cursor(epoch, int(position), event_id), int(due or 0) / POSITIONS_A_SECOND
        return Poll(head, int(base), int(alive), *_shown(epoch, shown), due)
    except (TypeError, ValueError):
        return None


def pairs(flat: list[bytes]) -> dict[str, bytes]:
    fields = (field.decode(errors="replace") for field in flat[::2])
    return dict(zip(fields, flat[1::2], strict=True))


def _position(field: bytes | None, otherwise: int) -> int:
    return int(field[:18]) if field and field.isdigit() else otherwise


def _with_prior(era: Era, prior: bytes) -> Era:
    era = era._replace(loss=Loss(min(int(prior[:1]), 2)) if prior[:1].isdigit() else Loss.ALL)
    if found := re.fullmatch(rb"(?s).(.{8})(.{16})(\d{1,15}) (\d{1,15}) (.*)", prior):
        head = Cursor(found[1], int(found[3]), found[2])
        return era._replace(prior=head, alive=int(found[4]), lineage=found[5])
    return era


def _shown(epoch: bytes, field: bytes) -> tuple[Cursor, float]:
    if found := re.fullmatch(rb"(?s)(\d{1,16}) (\d{1,16}) (.{16})", field):
        return Cursor(epoch, int(found[2]), found[3]), int(found[1]) / POSITIONS_A_SECOND
    return NOWHERE, 0.0

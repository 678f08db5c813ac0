"""Gives a load the tables and rows that it reads, as inputs."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from tiered._keys.text import key_text
from tiered._store.events import EVERY_TAG
from tiered.contrib._sql.channel import Channel
from tiered.contrib._sql.core import Load, Node
from tiered.contrib._sql.rules import StoredRule
from tiered.contrib._sql.schema.columns import row_tag, rows_tag, table_tag
from tiered.contrib._sql.schema.hidden import ANY_TABLE
from tiered.contrib._sql.tables import Table
from tiered.contrib._sql.text.parsing import RETURNING, ROW_VERBS, parse
from tiered.contrib._sql.text.statement import Pins, Read, values_of
from tiered.contrib._sql.text.steps import Step

ANY_TAG = "{}"
_MOST_ROWS = 10_000
# Not INSERT and the like: a loader that logs its work in a table does not depend on that table.
_READING = {"SELECT", "WITH", "VALUES", "TABLE", "DECLARE", "COPY", "CALL", "EXECUTE"}
_MEETS_ROWS = re.compile(r"\b(?:CONFLICT|SELECT)\b", re.I)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?")
# A time in a key's text, as a rule spells it.
_IN_UTC = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{6})?(?:\+00:00)?(?![-+.\d])")


def current_load(node: Node) -> Load | None:
    return next(iter(node.loads()), None)


def input_tag(namespace: str, text: str) -> str:
    return f"{{{namespace}}}{text}"


def note_reads(
    load: Load, channel: Channel, steps: Sequence[Step], parameters: Sequence[Any] | None
) -> list[Table]:
    """Returns the tracked tables that the statements read."""
    tracked, found = channel.tables.tracked, []
    style = None if parameters is None else channel.style
    given = parameters[0] if parameters and len(parameters) == 1 else None
    for step in steps if tracked else ():
        if step.verb in _READING or _returns_old_rows(step):
            reads = list(parse(step, channel.vendor, style).reads)
            named, behind = {read.table for read in reads}, channel.hidden()
            hidden = behind.reads(named, step.calls)
            if step.verb == "EXECUTE" and not behind.knows_any(step.calls):
                hidden = {ANY_TABLE}
            defined = behind.definitions(named | step.calls | hidden - {ANY_TABLE})
            if defined and any(table.following for table in tracked.values()):
                load.depends_on(map(table_tag, defined))
            reads += map(Read, tracked if ANY_TABLE in hidden else hidden)
            for name, pins in reads:
                if table := tracked.get(name):
                    _note_read(load, channel, table, pins, given)
                    found.append(table)
    return found


def _returns_old_rows(step: Step) -> bool:
    found = step.verb in ROW_VERBS and RETURNING.search(step.text)
    return bool(found and (step.verb != "INSERT" or _MEETS_ROWS.search(step.text)))


def note_rows(load: Load, table: Table, rows: Iterable[Sequence[Any]] | None) -> None:
    """`rows`: their primary keys, or None for all."""
    name = table.name.lower()
    tags = [table_tag(name)]
    # Two models may not agree on its primary key.
    if rows is not None and len(table.following) == 1:
        (primary,) = table.following
        with contextlib.suppress(TypeError, ValueError):
            if primary and all(column.kind for column in primary):
                tags = [rows_tag(name), *(row_tag(primary, row) for row in rows)]
    if table.following:
        load.depends_on(tags, table_tag(name))


def _note_read(load: Load, channel: Channel, table: Table, pins: Pins, given: Any) -> None:
    for primary in table.following:
        note_rows(load, table, _pinned([column.name for column in primary], pins, given))
    # A load that follows the table needs none of its rules.
    for each in () if table.following else table.rules:
        concerned = each.rule.wide == EVERY_TAG or each.rule.wide[1] == load.namespace
        if concerned and (rows := _pinned(each.columns, pins, given)):
            _note_rule(load, channel, each, rows)


def _note_rule(load: Load, channel: Channel, stored: StoredRule, rows: list[Any]) -> None:
    """The database finds a row by "07", by "KIM" or by a time in any zone. Its rule does not."""
    rule, name = stored.rule, load.namespace
    any_key = input_tag(name, "")
    own = load.keys()
    if channel.is_loose(rule):
        tags = [tag for row in rows for _, _, tag in rule.spelled(row)]
        load.depends_on(tags)
    of_tags = rule.wide == EVERY_TAG
    if any(column.zoned for column in rule.columns):
        if of_tags or not all(map(_IN_UTC.search, own)):
            load.depends_on([ANY_TAG if of_tags else any_key])
        return
    for row in rows:
        texts = [text for *_, text in stored.foreseen(dict(zip(stored.columns, row, strict=True)))]
        if of_tags:
            load.depends_on(texts)
        elif not texts and any(map(_has_odd_number, own)):
            load.depends_on([any_key])
        elif own.isdisjoint(texts):
            load.depends_on([input_tag(name, key) for key in texts])


def _has_odd_number(text: str) -> bool:
    """Such as "9.90" or "1e3", in a key for a column that only the ORM can read."""
    numbers = filter(_NUMBER.fullmatch, re.split("[(,)]", text))
    return any(key_text(Decimal(each)) != each for each in numbers)


def _pinned(names: Sequence[Any], pins: Pins, given: Any) -> list[Any] | None:
    if not names or any(name not in pins for name in names):
        return None
    try:
        choices = [list(values_of(pins[name], given)) for name in names]
    except (LookupError, TypeError):
        return None
    return list(itertools.product(*choices)) if math.prod(map(len, choices)) <= _MOST_ROWS else None

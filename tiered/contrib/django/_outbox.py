"""The relay's way to the outbox table."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import apps
from django.db import connections, transaction
from django.db.models import Q

from tiered.contrib._sql.relay import LETTERS_A_BATCH, VERSION, Letter, Mailbox


def _rows(alias: str) -> Any:
    return apps.get_model("tiered", "Outbox").objects.using(alias)


def post(alias: str, letters: Sequence[Letter]) -> None:
    """In the open transaction. `bulk_create` would wrap it in `atomic`, which is under way."""
    if letters:
        connection = connections[alias]
        quote = connection.ops.quote_name
        columns, places = ", ".join(map(quote, Letter._fields)), ", ".join(["%s"] * len(letters[0]))
        table = quote(_rows(alias).model._meta.db_table)
        with connection.cursor() as cursor:
            for letter in letters:
                cursor.execute(f"INSERT INTO {table} ({columns}) VALUES ({places})", tuple(letter))


class Office:
    def __init__(self, alias: str, prefix: str) -> None:
        self._alias = alias
        self._prefix = prefix
        # A connection that this thread already has is the application's to manage.
        self._borrowed = connections[alias].connection is not None

    @contextlib.contextmanager
    def open(self) -> Iterator[Mailbox]:
        connection = connections[self._alias]
        if not (self._borrowed or connection.get_autocommit()):
            connection.set_autocommit(True)
        # SQLite refuses a read transaction that turns into a write, and has no row locks.
        if connection.vendor == "sqlite" or not connection.get_autocommit():
            yield self
            return
        with transaction.atomic(using=self._alias):
            if connection.vendor == "postgresql":
                # Under a stricter level, relays would fail each other and the application.
                with connection.cursor() as cursor:
                    cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            yield self

    def is_shut(self) -> bool:
        # A test run forbids other threads, shares one SQLite among them, and drops its database.
        state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
        return hasattr(state, "saved_data")

    def rest(self) -> None:
        if self.is_shut():
            self.close()
        else:
            connections[self._alias].close_if_unusable_or_obsolete()  # As after a request.

    def close(self) -> None:
        if not self._borrowed:
            connections[self._alias].close()

    def unsent(self, epoch: str, young: tuple[float, float]) -> list[tuple[str, bytes]]:
        other = Q(epoch__lt=epoch) | Q(epoch__gt=epoch)  # Unlike exclude, this can use the index.
        rows = self._free().filter(other).exclude(epoch="", created__range=young)
        batch = rows.values_list("id", "payload")[:LETTERS_A_BATCH]
        return [(id, bytes(payload)) for id, payload in batch]

    def stamp(self, ids: Sequence[str], epoch: str, sent: float) -> None:
        self._among(self._free().filter(id__in=ids)).update(epoch=epoch, sent=sent)

    def delete(self, epoch: str, sent_before: float) -> int:
        old = self._among(self._free().filter(epoch=epoch, sent__lt=sent_before))
        return int(old.filter(epoch=epoch)._raw_delete(self._alias) or 0)

    def _free(self) -> Any:
        rows = _rows(self._alias).filter(prefix=self._prefix, version=VERSION)
        return rows.select_for_update(skip_locked=True)

    def _among(self, rows: Any) -> Any:
        ids = list(rows.values_list("id", flat=True)[:LETTERS_A_BATCH])
        return _rows(self._alias).filter(id__in=ids)

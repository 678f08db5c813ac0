"""For migrations: `from tiered.contrib.django.operations import InstallTriggers`."""

from collections.abc import Sequence
from typing import Any

from django.db import router
from django.db.migrations.operations.base import Operation

from tiered._base.errors import ConfigError
from tiered.contrib._sql.outbox import TABLE
from tiered.contrib._sql.triggers.notes import TriggerTable
from tiered.contrib._sql.triggers.statements import trigger_statements
from tiered.contrib.django import _models
from tiered.contrib.django._interceptor import DjangoConnection


class InstallTriggers(Operation):  # type: ignore[misc]
    """Has the database write a model's changes to the outbox of the cache with that `prefix`.

    `columns`: those that its rules name, beside the primary key. The migration must depend on
    `("tiered", "0001_initial")`.
    """

    def __init__(self, model_name: str, *, prefix: str, columns: Sequence[str] = ()) -> None:
        self.model_name = model_name
        self.prefix = prefix
        self.columns = [columns] if isinstance(columns, str) else columns

    def describe(self) -> str:
        return f"Install tiered's triggers for {self.model_name}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        """Triggers are no part of a model."""

    def database_forwards(
        self, app_label: str, editor: Any, from_state: Any, to_state: Any
    ) -> None:
        if ("tiered", "outbox") not in to_state.models:
            raise ConfigError('InstallTriggers needs the dependency ("tiered", "0001_initial")')
        self._run(app_label, editor, to_state, remove=False)

    def database_backwards(
        self, app_label: str, editor: Any, from_state: Any, to_state: Any
    ) -> None:
        self._run(app_label, editor, from_state, remove=True)

    def _run(self, app_label: str, editor: Any, state: Any, *, remove: bool) -> None:
        model = _models.concrete(state.apps.get_model(app_label, self.model_name))
        if not router.allow_migrate_model(editor.connection.alias, model):
            return
        found = _models.model_of(model)
        if unknown := set(self.columns) - found.columns.keys():
            names = ", ".join(found.columns)
            raise ConfigError(f"{self.model_name} has no column {min(unknown)!r}: {names}")
        named = [column for name in self.columns for column in found.columns[name]]
        watched = [TriggerTable.of(self.prefix, each, named) for each in found.layouts]
        editor.connection.ensure_connection()
        db = DjangoConnection(editor.connection)
        for statement in trigger_statements(db, db.quote(TABLE), watched, remove=remove):
            editor.execute(statement, params=None)

"""What needs no database."""

import importlib
import sys

import pytest

from tiered.contrib._sql.text.steps import Effect, script_of


@pytest.mark.parametrize(
    ("sql", "effect"),
    [
        (" (select 1) union (select 2)", Effect.READ),
        ("-- a\n/* b\n */ SELECT * FROM t FOR NO KEY UPDATE;", Effect.READ),
        ("WITH x AS (SELECT updated FROM t) SELECT * FROM x FOR UPDATE", Effect.READ),
        ("with x as (delete from t returning id) select * from x", Effect.WRITE),
        ("SELECT 1; UPDATE t SET a = 1", Effect.WRITE),
        ("EXPLAIN ANALYZE INSERT INTO t VALUES (1)", Effect.WRITE),
        ("CALL restock()", Effect.WRITE),
        ("COPY t FROM 'to'", Effect.WRITE),
        ("COPY (SELECT * FROM t) TO STDOUT", Effect.READ),
        ('SAVEPOINT "s1"', Effect.SAVEPOINT),
        ("rollback work to s1;", Effect.ROLLBACK_TO),
        ("ROLLBACK WORK", Effect.ROLLBACK),
        ("ROLLBACK PREPARED 'x'", Effect.NONE),
        ("BEGIN IMMEDIATE", Effect.BEGIN),
        ("BEGIN UPDATE t SET a = 1; END;", Effect.WRITE),
        ("CREATE TRIGGER t AFTER INSERT ON a BEGIN DELETE FROM b; END", Effect.DEFINE),
        ("SELECT '; COMMIT', $x$; END$x$", Effect.READ),
        ("commit", Effect.COMMIT),
    ],
)
def test_the_effect_of_a_statement(sql, effect):
    assert script_of(sql, "postgresql").steps[-1].effect is effect


@pytest.mark.parametrize("extra", ["sqlalchemy", "django"])
def test_a_missing_extra_says_how_to_install_it(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"tiered.contrib.{extra}")
    with pytest.raises(ImportError, match=rf"pip install 'tiered\[{extra}\]'"):
        importlib.import_module(f"tiered.contrib.{extra}")

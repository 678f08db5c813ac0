"""A history in words."""

from .checker import check
from .plan import OriginError


def how_to_replay(seed, without=None):
    mutation = f" --without {without}" if without else ""
    return f"To replay: python -m tests.simulation --replay {seed}{mutation}"


def explain(seed, history, without=None):
    """For a history that was made with `tracing`."""
    verdict = [f"[{rule}] {text}" for rule, text in check(history)] or ["Every promise was kept."]
    plan = str(history.plan).replace(repr(OriginError), "OriginError")
    lines = [f"Seed {seed}: {plan}", *history.trace, *verdict]
    return "\n".join([*lines, how_to_replay(seed, without)])

"""Judges a history against the promises, from the records alone: it asks the engine nothing."""

from typing import NamedTuple

from .answers import Answers
from .conduct import judge_conduct
from .loads import judge_loads
from .stored import judge_stored
from .timeline import Timeline


class Violation(NamedTuple):
    # A promise's number, or the name of another rule.
    rule: str
    text: str


def check(history):
    timeline = Timeline(history)
    found = [
        *Answers(timeline).judge(),
        *judge_loads(timeline),
        *judge_conduct(timeline),
        *judge_stored(timeline),
        *(("rest", text) for text in history.leftovers),
    ]
    return [Violation(*each) for each in found]

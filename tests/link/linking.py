"""Shorthand for driving a link."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from tiered._base.budget import Budget, NoReply
from tiered._base.runtime import ASYNC, BLOCKING, drive

PROTOCOL = int(os.environ.get("TIERED_TEST_PROTOCOL", "2"))
# A timeout that a loaded machine does not reach, and one for tests that wait it out.
AMPLE = 10.0
SHORT = 0.2


def commands(*lines):
    """Each line is a command's words, routed by its second."""
    return [(str(words[1:2] and words[1]).encode(), words) for words in lines]


def send(link, *lines, timeout=AMPLE):
    return drive(link.send(Budget(BLOCKING, timeout), commands(*lines)))


async def asend(link, *lines, timeout=AMPLE):
    return await link.send(Budget(ASYNC, timeout), commands(*lines))


def attempt(link, *lines, timeout=AMPLE):
    """The first reply, or the `NoReply` that was raised."""
    try:
        return send(link, *lines, timeout=timeout)[0]
    except NoReply as error:
        return error


def survey(link, timeout=AMPLE):
    return link.survey(Budget(BLOCKING, timeout))


def subscribe(link, channel=b"news"):
    return link.subscribe(Budget(BLOCKING, AMPLE), channel)


def blocked(server):
    return int(server.info("INFO", "clients")["blocked_clients"])


def start_program(source, *arguments):
    """A Python process, with warnings as errors, that has `link` to the URL in its arguments."""
    preamble = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from linking import *
        from tiered._store.link.connect import connect
        link = connect(sys.argv[1], {{"protocol": PROTOCOL}})
    """
    program = textwrap.dedent(preamble) + textwrap.dedent(source)
    return subprocess.Popen(
        [sys.executable, "-W", "error::ResourceWarning", "-c", program, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(program):
    with program:
        try:
            return program.communicate(timeout=30)[0].strip()
        finally:
            program.kill()


def documented_acl(case=None):
    """The rules in docs/redis.md, with those that its list adds for a case."""
    page = (Path(__file__).parents[2] / "docs" / "redis.md").read_text(encoding="utf-8")
    rules = re.search(r">PASSWORD(.*?)```", page, re.DOTALL)[1]
    if case:
        rules += " " + re.search(rf"^- {case}[^:]*: `(\+.*?)`", page, re.MULTILINE)[1]
    return rules.split()


def work_through(one, other):
    """Use each kind of call on two nodes."""
    mine, theirs = (
        cache.namespace("work", tags=lambda key, _: [f"t{key}"]) for cache in (one, other)
    )
    rows = dict.fromkeys(range(5), "old")
    assert mine.get_many(rows, lambda missing: rows) == rows
    assert theirs.lookup(0, str).source == "redis"
    assert theirs.get_many(rows) == rows
    mine.set(1, "new")
    assert mine.invalidate(2)
    assert one.invalidate_tags("t3")
    assert other.catch_up()
    assert theirs.get_many(rows) == {0: "old", 1: "new", 4: "old"}
    assert mine.clear()
    assert other.catch_up()
    assert theirs.get_or_load(0, lambda key: "new") == "new"
    assert one.health().state == other.health().state == "ok"

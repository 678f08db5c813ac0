"""Shorthand for driving a link."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tiered._base.call import Busy, Call
from tiered._base.runtime import ASYNC, BLOCKING, drive

PROTOCOL = int(os.environ.get("TIERED_TEST_PROTOCOL", "2"))
# A timeout that a loaded machine does not reach, and one for tests that wait it out.
AMPLE = 10.0
SHORT = 0.2


def commands(*lines):
    """Each line is a command's words, routed by its second."""
    return [(str(words[1:2] and words[1]).encode(), words) for words in lines]


def send(link, *lines, timeout=AMPLE):
    return drive(link.send(Call(BLOCKING, timeout), commands(*lines)))


async def asend(link, *lines, timeout=AMPLE):
    return await link.send(Call(ASYNC, timeout), commands(*lines))


def attempt(link, *lines, timeout=AMPLE):
    """The first reply, or the `Busy` that was raised."""
    try:
        return send(link, *lines, timeout=timeout)[0]
    except Busy as error:
        return error


def survey(link, timeout=AMPLE):
    return link.survey(Call(BLOCKING, timeout))


def subscribe(link, channel=b"news"):
    return link.subscribe(Call(BLOCKING, AMPLE), channel)


def blocked(server):
    return int(server.info("INFO", "clients")["blocked_clients"])


def start_program(source, *arguments):
    """A Python process, with warnings as errors, that has `link` to the URL in its arguments."""
    preamble = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from linking import *
        from tiered._shared.link.connect import connect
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

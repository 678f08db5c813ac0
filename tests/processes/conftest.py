import contextlib
import os
import signal

import pytest
from running import Program


@pytest.fixture
def program(server):
    """`program(source)` starts a Python process, in which a line `CACHE` opens a cache."""
    started = []

    def start(source, url=server.url, timeout=5):
        started.append(Program(source, url, timeout))
        return started[-1]

    yield start
    for each in started:
        with each.process, contextlib.suppress(ProcessLookupError):
            os.killpg(each.process.pid, signal.SIGKILL)  # With the children that it forked.

import contextlib
import functools
import os
import subprocess
import sys
import threading
from ast import literal_eval
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
RELEASES = {"0.1.0": "002cafa", "0.2.0": "dd42e90"}
LAST = [*RELEASES][-1]
# Before CPython 3.11.8, two threads in `ast.parse` can raise a SystemError.
PARSING = threading.Lock()


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """`released(version)` is a folder with that release, built. It needs the clone's history."""
    return functools.cache(lambda version: build(version, tmp_path_factory.mktemp("released")))


def build(version, folder):
    archive = subprocess.check_output(["git", "archive", RELEASES[version]], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    (folder / "pyproject.toml").unlink()  # cffi would read it, with a setuptools that may be older.
    script = "import runpy; runpy.run_path('native/build.py')['ffi'].compile()"
    environment = {**os.environ, "CFLAGS": "-O0"}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)
    return folder


class Process:
    """Runs one release. Calling it evaluates Python there, among the names of its program."""

    def __init__(self, child):
        self._child = child

    def __call__(self, expression):
        print(expression, file=self._child.stdin, flush=True)
        line = self._child.stdout.readline()
        with PARSING:
            worked, answer = literal_eval(line)
        assert worked, answer
        return answer

    def start(self, url, program="service", **settings):
        """Replace its program, and so its node, with a new one."""
        self(f"start({program!r}, url={url!r}, **{settings!r})")
        return self


@contextlib.contextmanager
def running(root):
    with subprocess.Popen(
        [sys.executable, HERE / "programs" / "evaluator.py"],
        env={**os.environ, "PYTHONPATH": str(root)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            process = Process(child)
            assert Path(process("tiered.__file__")).samefile(root / "tiered" / "__init__.py")
            yield process
        finally:
            child.kill()


@pytest.fixture(scope="session")
def process_of(released):
    """One process for each release, and with None for today's code."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda version: stack.enter_context(running(released(version) if version else ROOT))
        )


@pytest.fixture
def release():
    """A deploy begins at the last release. Tests of stored data go through them all."""
    return LAST


@pytest.fixture
def old(process_of, release, server):
    yield process_of(release)
    process_of(release)("stop()")


@pytest.fixture
def new(process_of, server):
    yield process_of(None)
    process_of(None)("stop()")


@pytest.fixture(params=["old-to-new", "new-to-old"])
def both(request, old, new):
    """The two releases, in each order: a deploy can be rolled back too."""
    return (old, new) if request.param == "old-to-new" else (new, old)

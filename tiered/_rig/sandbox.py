"""A temporary directory and one process in it, neither of which outlives their owner."""

import os
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# The keeper reads the id of the running process group from a pipe, and cleans up when the pipe
# closes. The kernel closes it however the owner ends. PR_SET_PDEATHSIG would not do: it fires
# when the starting thread ends, and it removes no files.
_KEEPER = """
while read -r line; do group=$line; done
[ -z "$group" ] || kill -s "$2" -- "-$group"
for attempt in 1 2 3 4 5; do rm -rf -- "$1" && break; sleep 1; done
"""
# The child reports its own id, so there is no moment at which it runs unknown to the keeper.
_LAUNCHER = 'echo $$ >&0; exec "$@" </dev/null'

_open: weakref.WeakSet["Sandbox"] = weakref.WeakSet()


class Sandbox:
    """Runs one process at a time in `directory`, with its output in `log()`."""

    # Linux gives each session its own share of the CPU, so busy clients cannot starve the server.
    own_session = True

    def __init__(self, stop_signal: signal.Signals = signal.SIGKILL) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="tiered-"))
        self._stop_signal = stop_signal
        self._process: subprocess.Popen[bytes] | None = None
        read_end, write_end = os.pipe()
        self._pipe = os.fdopen(write_end, "wb", buffering=0)
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, "sh", self.directory, stop_signal.name.removeprefix("SIG")],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(read_end)
        _open.add(self)

    @property
    def pid(self) -> int | None:
        """The id of the process while it lives, frozen or not."""
        process = self._process
        return process.pid if process and process.poll() is None else None

    def spawn(self, command: Sequence[str | Path], **popen_options: Any) -> None:
        self.stop()
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _LAUNCHER, "sh", *command],
                stdin=self._pipe,
                stdout=log,
                stderr=log,
                start_new_session=self.own_session,
                process_group=None if self.own_session else 0,
                **{"cwd": self.directory, **popen_options},
            )

    def send(self, number: signal.Signals) -> None:
        """Signal the process and its children, which may have outlived it."""
        # Until the process has been waited for, nothing else can get its id.
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses for a zombie.
                os.killpg(self._process.pid, number)

    def stop(self) -> None:
        if self._process:
            self.send(self._stop_signal)
            self._process.wait()
            self._process = None
            self._pipe.write(b"\n")

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def close(self) -> None:
        if not self._pipe.closed:
            self.stop()
            self._pipe.close()
            self._keeper.wait()


def _disown() -> None:
    """A forked child must neither keep a sandbox alive nor end it."""
    for sandbox in _open:
        sandbox._pipe.close()


os.register_at_fork(after_in_child=_disown)

"""However a drill ends, no process and no file outlives it."""

import os
import signal
import subprocess

import pytest
from drilling import COMMAND
from support import eventually


def processes():
    """The parent and the command of each living process, by its id."""
    table = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="], text=True)
    rows = (line.split(None, 3) for line in table.splitlines())
    return {int(row[0]): (int(row[1]), row[-1]) for row in rows if not row[2].startswith("Z")}


@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [
        ("terminal", signal.SIGINT, 130),
        ("command", signal.SIGKILL, -signal.SIGKILL),
        ("node", signal.SIGKILL, 1),
    ],
)
def test_nothing_is_left_behind(victim, number, code, tmp_path):
    duration = "2" if victim == "node" else "4"
    with subprocess.Popen(
        [*COMMAND, "redis-freeze", "--nodes", "1", "--rate", "20", "--duration", duration],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as drill:
        assert any("Redis frozen" in line for line in drill.stderr)
        running = processes()
        children = {pid for pid, (parent, _) in running.items() if parent == drill.pid}
        [forker] = (pid for pid in children if "fleet.node" in running[pid][1])
        nodes = [pid for pid, (parent, _) in running.items() if parent == forker]
        assert len(nodes) == 2 and list(tmp_path.iterdir())
        if victim == "terminal":
            os.killpg(drill.pid, number)
        else:
            # With its parent gone too, the other node must end by itself.
            for pid in [forker, nodes[0]] if victim == "node" else [drill.pid]:
                os.kill(pid, number)
        complaints = drill.stderr.read()
    assert drill.returncode == code
    assert "Traceback" not in complaints
    assert ("ended too early" in complaints) == (victim == "node")
    eventually(
        lambda: not {*children, *nodes} & processes().keys() and not list(tmp_path.iterdir())
    )

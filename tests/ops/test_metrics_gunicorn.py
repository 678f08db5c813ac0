import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import eventually

fetch = build_opener(ProxyHandler({})).open


@contextmanager
def gunicorn(environment, *options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = ["--workers=2", f"--bind=fd://{listener.fileno()}", *options, "metered_app:app"]
        process = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", f"--pythonpath={Path(__file__).parent}", *words],
            env={**os.environ, **environment},
            cwd=environment["HOME"],
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        try:
            yield listener.getsockname()
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.mark.parametrize("preload", [False, True])
def test_metrics_are_right_across_workers_that_come_and_go(server, tmp_path, preload):
    (files := tmp_path / "prometheus").mkdir()
    exports = tmp_path / "exports.jsonl"
    environment = {
        "APP_REDIS": server.url,
        "APP_EXPORTS": str(exports),
        "PROMETHEUS_MULTIPROC_DIR": str(files),
        "HOME": str(tmp_path),
        "XDG_RUNTIME_DIR": str(tmp_path),
    }
    requests = 0
    workers = set()

    def get(path):
        with fetch("http://{}:{}{}".format(*address, path), timeout=60) as response:
            return response.read().decode()

    def read():
        nonlocal requests
        requests += 1
        return int(get("/"))

    def read_from_a_new_worker():
        # A worker that is waiting for the rest of a request cannot take the next.
        with socket.create_connection(address) as busy:
            busy.sendall(b"GET /metrics HTTP/1.0\r\n")
            first = read()
            busy.sendall(b"\r\n")
            busy.recv(1)
        new = {first, read()} - workers
        workers.update(new)
        return new

    def prometheus(name):
        families = text_string_to_metric_families(get("/metrics"))
        return sum(s.value for family in families for s in family.samples if s.name == name)

    def opentelemetry():
        """As a backend does: the last value of each series, added up."""
        series = {}
        for line in exports.read_text().split("\n")[:-1]:
            for metric in json.loads(line)["resource_metrics"][0]["scope_metrics"][0]["metrics"]:
                for point in metric["data"]["data_points"] * (metric["name"] == "tiered.reads"):
                    series[str(point["attributes"])] = point["value"]
        return sum(series.values())

    def settled(processes_so_far):
        expected = requests + (1 if preload else processes_so_far)
        eventually(lambda: prometheus("tiered_reads_total") == expected == opentelemetry(), 30)
        eventually(lambda: prometheus("tiered_nodes") == 2 + preload)
        eventually(lambda: prometheus("tiered_local_entries") == 2)

    with gunicorn(environment, *["--preload"] * preload) as address:
        eventually(lambda: read_from_a_new_worker() and len(workers) == 2, 60)
        settled(2)
        killed, stopped = workers
        os.kill(killed, signal.SIGKILL)
        eventually(read_from_a_new_worker, 60)
        # Its last reads are too recent to have been written, other than at its exit.
        eventually(lambda: read_from_a_new_worker() or read() == stopped, 60)
        os.kill(stopped, signal.SIGTERM)
        eventually(lambda: read_from_a_new_worker() and len(workers) == 4, 60)
        settled(4)

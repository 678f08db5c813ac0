"""Metric files named by worker id, as under uWSGI, which also forks with no hook run."""

import os
import subprocess
import sys

SERVER = """
import ctypes, os, signal, sys, time
import prometheus_client
from prometheus_client import multiprocess, values

worker = 5_000_000  # Above any process id.
values.ValueClass = values.MultiProcessValue(lambda: worker)

from tiered import Cache
from tiered.contrib import prometheus

def scrape():
    families = multiprocess.MultiProcessCollector(None).collect()
    samples = [sample for family in families for sample in family.samples]
    names = ("app_busy", "tiered_nodes", "tiered_loads_total")
    return [sum(sample.value for sample in samples if sample.name == name) for name in names]

def expect(*wanted):
    deadline = time.monotonic() + 20
    while (found := scrape()) != list(wanted):
        assert time.monotonic() < deadline, (found, wanted)
        time.sleep(0.01)

def start(number, key):
    global worker
    # Fork while the heartbeat waits for this lock. If it held the client's lock, or waited for the
    # GIL, the child of a fork with no hooks would hang.
    with prometheus._LOCK:
        while not any(f.f_code.co_name == "update" for f in sys._current_frames().values()):
            time.sleep(0.005)
        child = ctypes.PyDLL(None).fork()
    if child:
        return child
    signal.alarm(60)
    worker = number
    busy.set(1)
    pages.get_or_load(key, str)
    signal.pause()

prometheus._INTERVAL = 0
busy = prometheus_client.Gauge("app_busy", "", multiprocess_mode="livesum")
busy.set(1)
cache = Cache("memory://", coherence_window=0.2)
pages = cache.namespace("pages")
prometheus.instrument(cache)
pages.get_many(range(5), lambda keys: dict.fromkeys(keys, "page"))
pages.get_or_load("master", str)
expect(1, 1, 2)
for loads in (3, 4):  # The second worker takes over the id of the first.
    child = start(5_000_001, f"worker {loads}")
    try:
        expect(2, 2, loads)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    expect(2, 1, loads)
"""


def test_only_tiereds_gauges_go_and_only_with_their_process(tmp_path):
    environment = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    ran = subprocess.run(
        [sys.executable, "-c", SERVER], env=environment, capture_output=True, text=True, timeout=90
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    assert not list(tmp_path.glob("*tiered*"))

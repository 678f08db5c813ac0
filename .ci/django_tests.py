"""Run Django's own cache and session tests on tiered's backend: `django_tests.py [SOURCE]`.

SOURCE is an unpacked source distribution of the installed Django. Without it, pip fetches one.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import django

from tiered._rig import RedisServer

SETTINGS = """
from test_sqlite import *

CACHES = {{"default": {{"BACKEND": "tiered.contrib.django.CacheBackend", "LOCATION": {url!r}}}}}
"""
# Django makes a class of its mixin for each backend. As for Redis, nothing is culled by count.
CASES = """
from cache import tests as theirs
from django.conf import settings
from django.test import TestCase, override_settings

CACHES = theirs.caches_setting_for_tests(settings.CACHES["default"], theirs.redis_excluded_caches)


@override_settings(CACHES=CACHES)
class BackendTests(theirs.BaseCacheTests, TestCase):
    pass
"""


def fetch(folder):
    download = ["download", "--quiet", "--no-deps", "--no-binary", "django", "--dest", folder]
    subprocess.run(
        [sys.executable, "-m", "pip", *download, f"django=={django.__version__}"], check=True
    )
    [archive] = folder.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def main(source=None):
    with tempfile.TemporaryDirectory() as name, RedisServer() as server:
        folder = Path(name)
        tests = (Path(source) if source else fetch(folder)) / "tests"
        (folder / "tiered_settings.py").write_text(SETTINGS.format(url=server.url))
        (folder / "tiered_cases.py").write_text(CASES)
        path = os.pathsep.join(filter(None, (name, os.environ.get("PYTHONPATH"))))
        # A label in the app `cache` has its models installed.
        labels = ["tiered_cases", "sessions_tests", "cache.tests.CacheHandlerTest"]
        command = [
            sys.executable,
            "runtests.py",
            "--settings=tiered_settings",
            "--parallel=1",
            *labels,
        ]
        return subprocess.run(command, cwd=tests, env={**os.environ, "PYTHONPATH": path}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

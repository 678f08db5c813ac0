"""Build the distributions, and use each as a user would, outside the checkout."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tiered._rig import RedisServer

ROOT = Path(__file__).resolve().parent.parent
# What each extra makes importable.
MODULES = {"cli": "rich", "console": "tiered.console"}


def run(folder, program, *arguments, accept=(0,)):
    """Run a program of the folder's virtual environment, which cannot see the checkout."""
    command = [Path(folder, "venv", "bin", program), *arguments]
    done = subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": ""}, check=False)
    if done.returncode not in accept:
        done.check_returncode()


@contextlib.contextmanager
def installed(requirement):
    print(f"\nInstalling {requirement}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", "venv"], cwd=folder, check=True)
        run(folder, "pip", "install", "--quiet", "--disable-pip-version-check", requirement)
        yield folder


def try_bare(requirement, example):
    with installed(requirement) as folder, RedisServer() as server:
        run(folder, "python", "-c", example.replace("redis://localhost:6379/0", server.url))
        # 3 means that the machine is too busy to judge.
        run(folder, "tiered", "drill", "redis-kill", "--report", "report.html", accept=(0, 3))
        if not server.call("EXISTS", "shop:products:7"):
            sys.exit("The README's example stored nothing in Redis.")


def try_extras(requirement, extras):
    modules = [MODULES.get(extra, f"tiered.contrib.{extra}") for extra in extras]
    with installed(f"tiered[{','.join(extras)}] @ {requirement}") as folder:
        run(folder, "python", "-c", f"import {', '.join(modules)}")


def main():
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "build", "--quiet", ROOT], check=True)
    [wheel], [sdist] = dist.glob("*-cp311-abi3-*.whl"), dist.glob("*.tar.gz")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.findall(r"```python\n(.*?)```", readme, re.S)[0]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    git_url = "git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # Older pips need a host.
    for requirement in (wheel, sdist, git_url):
        try_bare(requirement, example)
    # One at a time, since one extra can hide what another lacks.
    for extra in extras:
        try_extras(wheel.as_uri(), [extra])
    try_extras(git_url, extras)
    print("\nThe wheel, the sdist and the git URL all work, and so does each extra.")


if __name__ == "__main__":
    main()

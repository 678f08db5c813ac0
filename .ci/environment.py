"""Make the virtual environment for a make target: `environment.py TARGET DIRECTORY`."""

import subprocess
import sys
import sysconfig
from pathlib import Path


def pip_arguments(target):
    import tomllib  # Older Pythons lack it, and are to reach the message in main().

    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    every_extra = ",".join(project["optional-dependencies"])
    tests = ["--editable", f".[{every_extra}]", "--group", "test"]
    return {
        "test": tests,
        "matrix": tests,
        "docs": ["--group", "docs"],
        "drill": ["--editable", ".[cli]"],
        "django": ["--editable", ".[django]"],
        "package": ["--editable", ".", "build>=1.4"],
        "bench": ["--editable", ".[cli]", "--group", "bench"],
    }[target]


def main(target, directory):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            f"tiered needs Python 3.11 or newer, and {sys.executable} is "
            f"{sysconfig.get_python_version()}. Name another: make {target} PYTHON=python3.13"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit(
            f"{sys.executable} lacks its C headers, which the Bloom filter is built with. "
            "On Debian and Ubuntu: apt install python3-dev python3-venv"
        )
    print(f"Installing tiered into {directory}", flush=True)
    install = [f"{directory}/bin/python", "-m", "pip", "install", "--quiet"]
    for command in (
        [sys.executable, "-m", "venv", directory],
        [*install, "pip>=25.1"],  # The first with --group.
        [*install, *pip_arguments(target)],
    ):
        step = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if step.returncode:
            sys.exit(step.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""mypy and pyright flag the mistakes in typed_usage.py, and nothing else."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).with_name("typed_usage.py")


@pytest.mark.parametrize(
    "checker",
    [
        ["mypy", "--strict", "--follow-imports=silent"],
        ["pyright", "--pythonpath", sys.executable],
    ],
    ids=["mypy", "pyright"],
)
def test_wrong_arguments_are_flagged(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it looks for a newer release.
    done = subprocess.run(
        [sys.executable, "-m", *checker, SAMPLE],
        cwd=SAMPLE.parents[2],
        capture_output=True,
        text=True,
    )
    flagged = set(map(int, re.findall(r"typed_usage\.py:(\d+):(?:\d+ -)? error", done.stdout)))
    lines = enumerate(SAMPLE.read_text().splitlines(), 1)
    wrong = {number for number, line in lines if line.endswith("# wrong")}
    assert flagged == wrong != set(), done.stdout + done.stderr

"""Builds the extension with ASan and UBSan, and runs the filter's tests on that build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_the_filter_is_clean_under_asan_and_ubsan(tmp_path):
    for name in "native", "tiered":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for path in ROOT / "setup.py", HERE / "test_bloom_filter.py", HERE / "test_bloom_bytes.py":
        shutil.copy(path, tmp_path)
    (tmp_path / "setup.cfg").write_text("[options]\npackages = tiered, tiered._bloom\n")
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    run(*build, cwd=tmp_path, CC="gcc", CFLAGS=f"-O1 -Wall -Werror {SANITIZE}", LDFLAGS=SANITIZE)
    script = (
        "import os, sys, pytest, tiered._bloom._native as built\n"
        "assert os.path.samefile(os.path.dirname(built.__file__), 'tiered/_bloom')\n"
        "sys.exit(pytest.main(['-qs', '--assert=plain', '-k', 'not (measured or concurrent)']))"
    )
    output = run(
        *(sys.executable, "-c", script),
        cwd=tmp_path,
        LD_PRELOAD=run("gcc", "-print-file-name=libasan.so", cwd=tmp_path),
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",  # Python frees little at exit.
        PYTHONMALLOC="malloc",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    assert " passed" in output

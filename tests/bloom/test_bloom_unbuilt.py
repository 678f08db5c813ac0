import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import tiered


def test_a_clone_that_is_not_built_says_what_to_do(tmp_path):
    built = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(Path(tiered.__file__).parent, tmp_path / "tiered", ignore=built)
    # Without `site`, an editable install cannot supply the extension.
    script = f"import sys; sys.path.append({sysconfig.get_path('platlib')!r}); import tiered"
    command = [sys.executable, "-S", "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "Run `pip install -e .` in the clone" in result.stderr

import subprocess
import sys


def test_without_the_gil_the_import_is_refused():
    program = "import sys; sys._is_gil_enabled = lambda: False; import tiered"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: tiered needs the GIL" in run.stderr

"""What every layer needs: errors, time budgets, and the differences between threads and tasks."""

import sys

# Here, so that it comes before any other part of tiered.
if not getattr(sys, "_is_gil_enabled", lambda: True)():
    raise ImportError(
        "tiered needs the GIL, because its local hits take no lock. Use a standard build of "
        "CPython, or start this one with PYTHON_GIL=1."
    )

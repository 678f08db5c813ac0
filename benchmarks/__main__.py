"""Runs tiered beside its peers on a throwaway Redis, and judges the figures by their targets."""

import argparse
import pkgutil
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure
from benchmarks.sections import SECTIONS
from tiered import TieredError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a section failed. A missed target is a result, not a failure."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="see --list; or `all`")
    parser.add_argument("--list", action="store_true", help="name the sections")
    parser.add_argument("--quick", action="store_true", help="fewer, shorter rounds: rough figures")
    parser.add_argument("--markdown", action="store_true", help="print tables for the docs")
    options = parser.parse_intermixed_args(argv)
    if unknown := [name for name in options.sections if name not in [*SECTIONS, "all"]]:
        parser.error(f"no section {', '.join(unknown)}: choose from {', '.join(SECTIONS)}")
    if options.list:
        for name, section in SECTIONS.items():
            print(f"{name:14}{section.about}{'' if section.by_default else ' (only if named)'}")
        return 0
    try:
        print(report.machine(), end="\n\n", flush=True)
    except TieredError as error:
        parser.error(str(error))
    names = options.sections or [name for name, s in SECTIONS.items() if s.by_default]
    figures: list[Figure] = []
    failed = []
    for name in SECTIONS if "all" in names else names:
        start = time.monotonic()
        try:
            figures += _run(SECTIONS[name].function, options.quick, options.markdown)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"[{name}: {time.monotonic() - start:.0f} s]\n", file=sys.stderr)
    print(report.summary(figures))
    if failed:
        print(f"Sections that failed: {', '.join(failed)}.")
    return 1 if failed else 0


def _run(function: str, quick: bool, markdown: bool) -> list[Figure]:
    if module := function.endswith(":main") and function.removesuffix(":main"):
        # In a process of its own, where `sys.argv` holds none of our options.
        command = [sys.executable, "-c", f"from benchmarks.{module} import main; main()"]
        subprocess.check_call(command, cwd=Path(__file__).parent.parent)
        print(flush=True)
        return []
    figures = []
    with ExitStack() as resources:
        for result in pkgutil.resolve_name(f"benchmarks.{function}")(Bench(resources, quick)):
            print(report.render(result, markdown), flush=True)
            if isinstance(result, Figure):
                figures.append(result)
    return figures


if __name__ == "__main__":
    sys.exit(main())

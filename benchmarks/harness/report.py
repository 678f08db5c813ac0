"""Prints figures for a terminal, or as Markdown for the docs."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.harness.figures import Figure, Table, Verdict, show
from tiered._rig import find_server

_PACKAGES = ["tiered", "redis", "hiredis", "msgspec", "cachetools", "aiocache", "async-lru"]
_PACKAGES += ["cachebox", "cachekit", "cashews", "dogpile.cache", "moka-py", "pydantic", "trio"]
_PACKAGES += ["django-vcache", "valkey-glide", "valkey-glide-sync"]


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    banner = subprocess.check_output([find_server(), "--version"], text=True).split()
    installed = {package.name.replace("_", "-"): package for package in metadata.distributions()}
    versions = [f"{name} {installed[name].version}" for name in _PACKAGES if name in installed]
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{platform.system()}, {platform.python_implementation()} {platform.python_version()}, "
        f"{banner[0]} {banner[2].removeprefix('v=')} on loopback.\n{', '.join(versions)}."
    )


def render(result: Figure | Table, markdown: bool) -> str:
    if isinstance(result, Figure):
        rows, remarks = _rows_of(result), [*_judgements(result), *result.notes]
    else:
        rows, remarks = result.rows, result.notes
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    if markdown:
        lines.insert(1, ["---", *["---:"] * (len(columns) - 1)])
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        bullets = "\n".join(f"- {remark}" for remark in remarks)
        return "\n\n".join(filter(None, [f"### {result.title}", table, bullets])) + "\n"
    return "\n  ".join([result.title, *_aligned(lines), *remarks]) + "\n"


def sentence(verdict: Verdict) -> str:
    outcome = {True: "met", False: "missed", None: "not measured"}[verdict.met]
    kind = "target" if verdict.binding else "further goal"
    return f"{verdict.subject}: {verdict.found}; {kind} {verdict.target}: {outcome}."


def summary(figures: Iterable[Figure]) -> str:
    judged = [(f.title, v) for f in figures for v in f.verdicts() if v.binding]
    if not judged:
        return "These sections have no targets."
    unmet = [f"- {title}. {sentence(verdict)}" for title, verdict in judged if not verdict.met]
    return "\n".join([f"Targets met: {len(judged) - len(unmet)} of {len(judged)}.", "", *unmet])


def _rows_of(figure: Figure) -> list[dict[str, str]]:
    rows, subjects = [], figure.subjects
    for name, value in figure.values.items():
        rows.append({"": name, "figure": show(value, figure.unit)})
        if subjects and name not in subjects:
            rows[-1]["tiered's lead"] = f"{figure.lead(subjects[0], name):.2f}x"
    return rows


def _judgements(figure: Figure) -> list[str]:
    verdicts = list(figure.verdicts())
    if (
        len(verdicts) > 2
        and len({v.target for v in verdicts}) == 1
        and all(v.met for v in verdicts)
    ):
        return [f"Target {verdicts[0].target}: met by all."]
    return list(map(sentence, verdicts))


def _aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return [
        "   ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in lines
    ]

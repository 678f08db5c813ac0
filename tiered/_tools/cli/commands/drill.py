"""`tiered drill`: rehearse a fault, and see what the database goes through."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tiered._base.errors import ConfigError, TieredError
from tiered._config.spelling import suggestion
from tiered._tools.cli import connection
from tiered._tools.cli.output import Output
from tiered._tools.cli.parsers import Subparsers, add_command
from tiered._tools.drill.live import drill as live
from tiered._tools.drill.plan import LivePlan, Plan, Thresholds, flag, metavar, options_of, read
from tiered._tools.drill.report import charts, page, terminal
from tiered._tools.drill.report.model import Drill, Report
from tiered._tools.drill.tuning import Tuning

_ONLY_LIVE = (*options_of(LivePlan), "node", "end", "url", "prefix", "timeout")
_ONLY_THROWAWAY = (*options_of(Plan), "all", "namespace", "set", "max_stale_age")
_USAGE = """%(prog)s [SCENARIO ... | --all | --list] [options]
       %(prog)s live --for TIME [--node ID | --share SHARE] [options]"""
_DETAILS = (
    "It runs a fault on a throwaway fleet, beside a plain Redis cache-aside, and checks every "
    "read. With no scenario, it runs a short tour. Only `live` ever connects to your Redis. Exits "
    "with 0 for a pass, 1 for a failure, 2 for wrong use, and 3 if this machine was too busy."
)
_EPILOG = (
    "The fault begins at 25 percent of the duration and ends at 65 percent. --config never uses "
    "the file's URL or credentials and imports none of its code: bloom and stale_on get the "
    "drill's own keys and exception, and in --set they take on or off. Without --config, a "
    "scenario uses the settings that remedy its fault. A drill records 10 million reads at most: "
    "to model a larger service, scale the rate, the capacity and the limits down together. A live "
    "drill reports the drilled nodes' own counts, so it has no baseline and no count of wrong "
    "reads, and judges database load only with --max-origin-load. Each node ends it by its own "
    "clock, even if this command dies."
)


def register(subparsers: Subparsers) -> None:
    summary = "rehearse an outage, and see what the database goes through"
    parser = add_command(subparsers, "drill", run, summary, _DETAILS)
    parser.usage, parser.epilog = _USAGE, _EPILOG
    parser.add_argument("scenarios", metavar="SCENARIO", nargs="*", help="see --list")
    parser.add_argument("--list", action="store_true", help="list the scenarios")
    parser.add_argument("--all", action="store_true", help="run every scenario")

    group = parser.add_argument_group("settings")
    group.add_argument("--config", metavar="FILE", help="drill the settings in this file")
    group.add_argument("--namespace", metavar="NAME", help="which of its namespaces")
    group.add_argument(
        "--set", metavar="NAME=VALUE", action="append", help="change one setting; may be repeated"
    )
    group = parser.add_argument_group("output")
    group.add_argument("--report", metavar="FILE", help="also write it as one HTML page")
    group.add_argument("--chart", metavar="FILE", help="also write the database's load as SVG")
    for title, kind in ("workload", Plan), ("thresholds", Thresholds), ("live", LivePlan):
        group = parser.add_argument_group(title)
        for name, option in options_of(kind).items():
            help = option.help.replace("%", "%%")
            group.add_argument(flag(name), dest=name, metavar=metavar(option), help=help)
    group.add_argument("--node", metavar="ID", action="append", help="an id or a name; repeatable")
    group.add_argument("--end", action="store_true", help="end the live drill that is on")
    connection.add_arguments(parser, config=False)


def run(options: argparse.Namespace, output: Output) -> int:
    if options.list:
        return _list(output)
    for name in filter(vars(options).get, ("report", "chart")):
        _check_writable(getattr(options, name), flag(name))
    is_live = _is_live(options)
    if options.end:
        return _end(options, output)
    drills = []
    for drill in [_live(options)] if is_live else _throwaway(options):
        drills.append(drill)
        if not options.json:
            terminal.show_drill(drill)
    report = Report(passed=all(drill.passed for drill in drills), drills=drills)
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(report).decode()))
    elif len(drills) > 1:
        terminal.show_summary(report)
    _save(report, options)
    if any(drill.verdict == "failed" for drill in drills):
        return 1
    return 0 if report.passed else 3


def _list(output: Output) -> int:
    from tiered._tools.drill.scenarios import SCENARIOS  # They do not import on Windows.

    stories = {name: scenario.story for name, scenario in SCENARIOS.items()}
    lines = (f"{name:<20}{story}" for name, story in stories.items())
    output.result({"scenarios": stories}, lines)
    return 0


def _is_live(options: argparse.Namespace) -> bool:
    """An option of the other kind of drill is refused: ignored, it would mislead."""
    is_live = "live" in map(str.lower, options.scenarios)
    if is_live and len(options.scenarios) > 1:
        raise ConfigError("`live` drills a running fleet, and takes no scenario")
    for name in _ONLY_THROWAWAY if is_live else _ONLY_LIVE:
        if getattr(options, name) not in (None, False):
            where = "a throwaway fleet, not for `live`" if is_live else "`tiered drill live` only"
            raise ConfigError(f"{flag(name)} is for {where}")
    return is_live


def _live(options: argparse.Namespace) -> Drill:
    plan, limits = LivePlan(**read(LivePlan, options)), Thresholds(**read(Thresholds, options))
    if options.seconds is None:
        raise ConfigError("say for how long, as in `tiered drill live --for 60s --share 0.25`")
    if options.node and options.share:
        raise ConfigError("give --node or --share, not both")
    with connection.connect(options) as operator, terminal.progress("live") as show:
        return live.drill(operator, options.node or (), plan, limits, show)


def _end(options: argparse.Namespace, output: Output) -> int:
    with connection.connect(options) as operator:
        ended = operator.end_drill() is not None
    output.result({"ended": ended}, ["The drill is called off." if ended else "No drill is on."])
    return 0


def _throwaway(options: argparse.Namespace) -> Iterator[Drill]:
    from tiered._rig import find_server
    from tiered._tools.drill.scenarios import SCENARIOS, TOUR, TOUR_DURATION
    from tiered._tools.drill.throwaway import drill

    names = list(dict.fromkeys(name.lower().replace("_", "-") for name in options.scenarios))
    for name in names:
        if name not in SCENARIOS:
            raise ConfigError(f"there is no scenario {name!r}; {suggestion(name, SCENARIOS)}")
    if names and options.all:
        raise ConfigError("name scenarios or give --all, not both")
    if options.namespace and not options.config:
        raise ConfigError("--namespace picks a section of a file: give --config too")
    sizes, limits = read(Plan, options), Thresholds(**read(Thresholds, options))
    if not names and not options.all:
        names, sizes = list(TOUR), {"duration": TOUR_DURATION} | sizes
    own = None if options.config is None else Tuning.from_file(options.config, options.namespace)
    runs = []
    for scenario in (SCENARIOS[name] for name in names or SCENARIOS):
        plan = Plan(**{**scenario.plan, **sizes})
        tuning = (own or Tuning(scenario.remedy(plan))).changed(options.set or [])
        runs.append((scenario, plan, tuning.outgrown_by(plan) if scenario.routine else tuning))
    if options.chart and len(runs) > 1:
        raise ConfigError("--chart draws one scenario: name one, or use --report")
    try:
        find_server()
    except TieredError as error:  # No drill ran, so none failed.
        raise ConfigError(str(error)) from None
    for each in runs:
        with terminal.progress(each[0].name) as show:
            result = drill(*each, limits, show)
        yield result


def _check_writable(name: str, option: str) -> None:
    """Before the drill, so that its result is not lost."""
    path = Path(name)
    try:
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        reason = "it is a folder" if isinstance(error, IsADirectoryError) else error.strerror
        raise ConfigError(f"{option} {name} cannot be written: {reason}") from None


def _save(report: Report, options: argparse.Namespace) -> None:
    try:
        if options.report:
            Path(options.report).write_text(page.page(report), encoding="utf-8")
        if options.chart:
            Path(options.chart).write_text(charts.origin_load(report.drills[0]), encoding="utf-8")
    except OSError as error:
        raise TieredError(f"the report cannot be written: {error}") from None

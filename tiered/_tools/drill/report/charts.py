"""A drill's timelines as SVG. They need no style sheet, and read on a light or a dark page."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from tiered._tools.drill.report import words
from tiered._tools.drill.report.model import SOURCES, Drill, Point, Side

# Scaled down to a phone, the text of a wide chart would be too small to read.
WIDE, NARROW = 880, 330
_LEFT, _RIGHT, _TOP = 58, 14, 56
_INK, _RED = "#78828f", "#e5484d"
_SIDES = {"tiered": "#1f8fe5", "plain Redis": "#e07b1a"}
_SOURCES = {
    "local": ("local tier", "#1f8fe5"),
    "stale": ("stale value", "#8ecbf5"),
    "redis": ("Redis", "#2fa88a"),
    "bloom": ("Bloom filter", "#9d7be0"),
    "origin": ("database", "#f0b13c"),
    "error": ("error", _RED),
}


def origin_load(drill: Drill, width: int = WIDE) -> str:
    limit = drill.thresholds["max_origin_load"]
    rates = [point.loads_per_second for side in drill.sides.values() for point in side.timeline]
    highest = max([*rates, (limit or 0) * 1.1, 4])
    rough = 10 ** math.floor(math.log10(highest / 4))
    step = next(rough * each for each in (1, 2, 5, 10) if highest / (rough * each) <= 5)
    steps = math.ceil(highest / step)
    chart = _Chart(drill, "Database loads a second", width, 210)
    chart.levels([words.count(step * index) for index in range(steps + 1)])
    if limit:
        chart.limit(limit / (step * steps), f"limit: {limit:,g} a second")
    chart.lines(
        lambda point: point.loads_per_second, lambda rate: rate / (step * steps), words.count
    )
    return chart.svg()


def latency(drill: Drill, width: int) -> str | None:
    """None if no latency was measured."""
    times = [point.p99 for side in drill.sides.values() for point in side.timeline if point.p99]
    if not times:
        return None
    low = min(math.floor(math.log10(min(times))), -3)
    high = max(math.ceil(math.log10(max(times))), -1)
    chart = _Chart(drill, "Read latency, p99 (log scale)", width, 170)
    powers = range(low, high + 1)
    chart.levels(
        [f"{10**each:g} s" if each >= 0 else f"{10.0 ** (each + 3):g} ms" for each in powers]
    )
    chart.lines(
        lambda point: point.p99, lambda p99: (math.log10(p99) - low) / (high - low), words.duration
    )
    return chart.svg()


def serving_tier(drill: Drill, name: str, width: int) -> str:
    side = drill.sides[name]
    chart = _Chart(drill, f"Who answered: {name}", width, 96)
    chart.levels(["0%", "50%", "100%"])
    chart.stack(side)
    return chart.svg()


class _Chart:
    """Time runs along the bottom, with the fault shaded. Heights are given from 0 to 1."""

    def __init__(self, drill: Drill, title: str, width: int, height: int) -> None:
        self._drill, self._title, self._width, self._height = drill, title, width, height
        self._duration = drill.tiered.total.ended
        self._bottom = _TOP + height
        self._end = self._bottom + 26
        self._parts = [_text(0, 16, title, 'font-size="15" font-weight="600"')]
        began, ended = self._x(drill.fault.began), self._x(drill.fault.ended)
        self._parts += [
            f'<rect x="{began:.1f}" y="{_TOP - 24}" width="{ended - began:.1f}" '
            f'height="{height + 24}" fill="{_RED}" opacity="0.11"/>',
            _text(
                (began + ended) / 2,
                _TOP - 8,
                drill.fault.name,
                f'text-anchor="middle" fill="{_RED}" font-weight="600"',
            ),
        ]
        steps = (0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, self._duration)
        step = next(each for each in steps if self._duration / each <= width // 64)
        for index in range(int(self._duration / step) + 1):
            x = min(self._x(index * step), width - 18)
            self._parts.append(
                _text(x, self._bottom + 18, f"{index * step:g} s", 'text-anchor="middle"')
            )

    def levels(self, labels: Sequence[str]) -> None:
        for index, label in enumerate(labels):
            y = self._y(index / (len(labels) - 1))
            self._parts += [
                self._rule(y, f'stroke="currentColor" opacity="{0.2 if index else 0.6}"'),
                _text(_LEFT - 8, y + 4, label, 'text-anchor="end"'),
            ]

    def limit(self, level: float, label: str) -> None:
        y = self._y(level)
        self._parts += [
            self._rule(y, 'stroke="currentColor" stroke-width="1.5" stroke-dasharray="6 4"'),
            _text(_LEFT + 6, y - 6, label),
        ]

    def lines(
        self,
        value: Callable[[Point], float | None],
        level: Callable[[float], float],
        spell: Callable[[float | None], str],
    ) -> None:
        sides = self._drill.sides
        for name, side in reversed(sides.items()):
            points = " ".join(
                f"{self._x(point.at):.1f},{self._y(level(each)):.1f}"
                for point in side.timeline
                if (each := value(point)) is not None
            )
            self._parts.append(
                f'<polyline points="{points}" fill="none" stroke="{_SIDES[name]}" '
                'stroke-width="2.5" stroke-linejoin="round" stroke-linecap="round"/>'
            )
        self._legend([(name, _SIDES[name]) for name in sides])
        for index, (x, width, point) in enumerate(self._slices(self._drill.tiered)):
            told = (f"{name} {spell(value(side.timeline[index]))}" for name, side in sides.items())
            self._tip(x, width, point, ", ".join(told))

    def stack(self, side: Side) -> None:
        for x, width, point in self._slices(side):
            total, below = sum(point.sources.values()), 0.0
            present = [source for source in SOURCES if point.sources.get(source)]
            for source in present:
                part = point.sources[source] / total
                below += part
                self._parts.append(
                    f'<rect x="{x + 0.5:.1f}" y="{self._y(below):.1f}" width="{width - 1:.1f}" '
                    f'height="{part * self._height:.1f}" fill="{_SOURCES[source][1]}"/>'
                )
            told = (f"{_SOURCES[source][0]} {point.sources[source]:,}" for source in present)
            self._tip(x, width, point, ", ".join(told))
        used = [each for each in SOURCES if any(point.sources.get(each) for point in side.timeline)]
        self._legend([_SOURCES[source] for source in used])

    def svg(self) -> str:
        label = escape(f"{self._title}, in the drill {self._drill.scenario}")
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" '
                f'viewBox="0 0 {self._width} {self._end}" '
                f'role="img" aria-label="{label}" color="{_INK}" fill="currentColor" '
                'font-family="system-ui, -apple-system, Segoe UI, sans-serif" font-size="13">',
                *self._parts,
                "</svg>\n",
            ]
        )

    def _slices(self, side: Side) -> Iterator[tuple[float, float, Point]]:
        width = (self._width - _LEFT - _RIGHT) / max(len(side.timeline), 1)
        return ((self._x(point.at) - width / 2, width, point) for point in side.timeline)

    def _tip(self, x: float, width: float, point: Point, text: str) -> None:
        self._parts.append(
            f'<rect class="slice" x="{x:.1f}" y="{_TOP}" width="{width:.1f}" '
            f'height="{self._height}" opacity="0"><title>{point.at:.1f} s: {escape(text)}'
            "</title></rect>"
        )

    def _legend(self, entries: Sequence[tuple[str, str]]) -> None:
        """Below the chart, on as many lines as it needs."""
        x = self._width
        for label, colour in entries:
            room = 7 * len(label) + 32
            if x + room > self._width:
                x, self._end = _LEFT, self._end + 20
            self._parts += [
                f'<rect x="{x}" y="{self._end - 16}" width="12" height="12" fill="{colour}"/>',
                _text(x + 18, self._end - 5, label),
            ]
            x += room

    def _rule(self, y: float, attributes: str) -> str:
        return f'<path d="M{_LEFT} {y:.1f}H{self._width - _RIGHT}" {attributes}/>'

    def _x(self, seconds: float) -> float:
        return _LEFT + seconds / self._duration * (self._width - _LEFT - _RIGHT)

    def _y(self, level: float) -> float:
        return self._bottom - level * self._height


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'

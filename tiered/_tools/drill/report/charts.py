"""A drill's timelines as SVG. They need no style sheet, and read on a light or a dark page."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from tiered._tools.drill.report.markup import Markup, tag
from tiered._tools.drill.report.model import Drill, Point, Side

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


def every(drill: Drill, width: int) -> Iterator[Markup]:
    yield origin_load(drill, width)
    if times := [
        point.p99 for side in drill.sides.values() for point in side.timeline if point.p99
    ]:
        low = min(math.floor(math.log10(min(times))), -3)
        powers = range(low, max(math.ceil(math.log10(max(times))), -1) + 1)
        levels = [f"{10**n:g} s" if n >= 0 else f"{10.0 ** (n + 3):g} ms" for n in powers]
        chart = _Chart(drill, "Read latency, p99 (log scale)", width, 170, levels)
        yield chart.lines(
            lambda p: (math.log10(p.p99) - low) / (len(powers) - 1) if p.p99 else None
        )
    for name, side in drill.sides.items():
        yield _Chart(drill, f"Who answered: {name}", width, 96, ["0%", "50%", "100%"]).stack(side)


def origin_load(drill: Drill, width: int = WIDE) -> Markup:
    limit = drill.thresholds["max_origin_load"]
    rates = [point.loads_per_second for side in drill.sides.values() for point in side.timeline]
    highest = max([*rates, (limit or 0) * 1.1, 4])
    rough = 10 ** math.floor(math.log10(highest / 4))
    step = next(rough * each for each in (1, 2, 5, 10) if highest / (rough * each) <= 5)
    levels = range(0, math.ceil(highest) + step, step)
    chart = _Chart(drill, "Database loads a second", width, 210, [f"{n:,}" for n in levels])
    if limit:
        y = chart.rule(limit / levels[-1], stroke_width=1.5, stroke_dasharray="6 4")
        chart.text(_LEFT + 6, y - 6, f"limit: {limit:,g} a second")
    return chart.lines(lambda point: point.loads_per_second / levels[-1])


class _Chart:
    """Time runs along the bottom, with the fault shaded. Heights are given from 0 to 1."""

    def __init__(
        self, drill: Drill, title: str, width: int, height: int, levels: Sequence[str]
    ) -> None:
        self._drill, self._title, self._width, self._height = drill, title, width, height
        self._duration, self._parts = drill.tiered.total.ended, list[Markup]()
        self.text(0, 16, title, font_size=15, font_weight=600)
        fault = drill.tiered.phases[1]
        left, right = self._x(fault.began), self._x(fault.ended)
        self._rect(left, _TOP - 24, right - left, height + 24, _RED, opacity=0.11)
        self.text((left + right) / 2, _TOP - 8, fault.name, "middle", fill=_RED, font_weight=600)
        steps = (0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, self._duration)
        step = next(each for each in steps if self._duration / each <= width // 64)
        for at in (index * step for index in range(int(self._duration / step) + 1)):
            self.text(min(self._x(at), width - 18), self._y(0) + 18, f"{at:g} s", "middle")
        for index, label in enumerate(levels):
            y = self.rule(index / (len(levels) - 1), opacity=0.2 if index else 0.6)
            self.text(_LEFT - 8, y + 4, label, "end")

    def text(self, x: float, y: float, text: str, anchor: str = "", **style: str | float) -> None:
        self._parts.append(tag("text", text, x=x, y=y, text_anchor=anchor, **style))

    def rule(self, level: float, **style: str | float) -> float:
        path = f"M{_LEFT} {self._y(level):.1f}H{self._width - _RIGHT}"
        self._parts.append(tag("path", d=path, stroke="currentColor", **style))
        return self._y(level)

    def lines(self, level: Callable[[Point], float | None]) -> Markup:
        """The chart with a line for each cache."""
        pen = {"fill": "none", "stroke_width": "2.5", "stroke_linejoin": "round"}
        for name, side in reversed(self._drill.sides.items()):
            known = ((p.at, each) for p in side.timeline if (each := level(p)) is not None)
            points = " ".join(f"{self._x(at):.1f},{self._y(each):.1f}" for at, each in known)
            self._parts.append(tag("polyline", points=points, stroke=_SIDES[name], **pen))
        return self._svg({name: _SIDES[name] for name in self._drill.sides})

    def stack(self, side: Side) -> Markup:
        """The chart with a bar for each slice of time, divided among the sources."""
        width, used = (self._width - _LEFT - _RIGHT) / max(len(side.timeline), 1) - 1, set()
        for point in side.timeline:
            x, level = self._x(point.at) - width / 2, 0.0
            for source in filter(point.sources.get, _SOURCES):
                level += (part := point.sources[source] / sum(point.sources.values()))
                self._rect(x, self._y(level), width, part * self._height, _SOURCES[source][1])
                used.add(source)
        return self._svg(dict(each for source, each in _SOURCES.items() if source in used))

    def _svg(self, legend: Mapping[str, str]) -> Markup:
        x, end = self._width, self._y(0) + 26
        for label, colour in legend.items():  # Below the chart, on as many lines as it needs.
            if x + (room := 7 * len(label) + 32) > self._width:
                x, end = _LEFT, end + 20
            self._rect(x, end - 16, 12, 12, colour)
            self.text(x + 18, end - 5, label)
            x += room
        return tag(
            "svg",
            self._parts,
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"0 0 {self._width} {end:g}",
            role="img",
            aria_label=f"{self._title}, in the drill {self._drill.scenario}",
            color=_INK,
            fill="currentColor",
            font_family="system-ui, -apple-system, Segoe UI, sans-serif",
            font_size=13,
        )

    def _rect(self, x: float, y: float, w: float, h: float, fill: str, **style: float) -> None:
        self._parts.append(tag("rect", x=x, y=y, width=w, height=h, fill=fill, **style))

    def _x(self, seconds: float) -> float:
        return _LEFT + seconds / self._duration * (self._width - _LEFT - _RIGHT)

    def _y(self, level: float) -> float:
        return _TOP + (1 - level) * self._height

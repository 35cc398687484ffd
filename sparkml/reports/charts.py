"""Small charts, as SVG. A live display redraws them on the driver's own thread, where matplotlib would be too slow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

GREY = "#9aa0a6"
PALETTE = ("#3b78c3", "#e07b28", "#2f9e5b", "#c9424a", "#8a63c7", "#946241", "#d066ad", "#17a2b0", "#a3a329", "#5c6470")
STATE_COLOURS = {
    "complete": "#2f9e5b",
    "running": "#3b78c3",
    "stopped": GREY,
    "waiting": GREY,
    "diverged": "#e07b28",
    "failed": "#c9424a",
    "timed_out": "#8a63c7",
}
_LEFT, _TOP, _HIGH = 56, 10, 200


@dataclass(frozen=True)
class Series:
    """One line, or one set of dots, in a chart."""

    name: str
    x: Any
    y: Any
    colour: str | None = None
    dots: bool = False
    line: bool = True
    listed: bool = True  # in the legend


class _Scale:
    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values, default=0), max(values, default=1)
        self._low, self._high = (low, high) if high > low else (low - (abs(low) or 1) / 2, low + (abs(low) or 1) / 2)
        self._start, self._end = start, end
        self._is_whole = all(float(value).is_integer() for value in values) and high - low > 1

    def __call__(self, value: float) -> float:
        share = (min(max(value, self._low), self._high) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        power = 10 ** math.floor(math.log10((self._high - self._low) / 5))
        step = next(power * each for each in (1, 2, 5, 10) if (self._high - self._low) / (power * each) <= 6)
        step = max(1, step) if self._is_whole else step
        return [at * step for at in range(math.ceil(self._low / step - 1e-9), math.floor(self._high / step + 1e-9) + 1)]


def _text(x: float, y: float, text: Any, anchor: str = "middle") -> Markup:
    return Markup('<text x="{}" y="{}" text-anchor="{}" fill="currentColor">{}</text>').format(x, y, anchor, text)


def _line(points: Sequence[tuple[float, float]], colour: str, title: str = "", width: float = 1.6) -> Markup:
    path = " ".join(f"{x},{y}" for x, y in points)
    tag = '<polyline points="{}" fill="none" stroke="{}" stroke-width="{}"><title>{}</title></polyline>'
    return Markup(tag).format(path, colour, width, title)


def _box(x: float, y: float, width: float, height: float, colour: str, title: str) -> Markup:
    tag = '<rect x="{}" y="{}" width="{}" height="{}" fill="{}"><title>{}</title></rect>'
    return Markup(tag).format(x, y, round(max(1, width), 1), height, colour, title)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _figure(title: str, parts: list[Markup], width: float, height: float, legend: dict[str, str]) -> Markup:
    keys = Markup(" ").join(
        Markup('<span style="display:inline-block;margin-right:.6em"><span style="color:{}">■</span> {}</span>').format(
            colour, _cut(name, 30)
        )
        for name, colour in legend.items()
    )
    return Markup(
        '<figure style="display:inline-block;vertical-align:top;margin:1em .8em 0 0;width:{0}px;max-width:100%">'
        '<figcaption><b>{2}</b></figcaption><svg viewBox="0 0 {0} {1}" role="img" font-size="11">{3}</svg>'
        '<div style="font-size:12px">{4}</div></figure>'
    ).format(width, height, title, Markup("").join(parts), keys)


def _x_axis(across: _Scale, label: str, width: float, bottom: float) -> list[Markup]:
    parts = [_text((_LEFT + width) / 2, bottom + 32, label)]
    for tick in across.ticks():
        parts += [
            _line([(across(tick), _TOP), (across(tick), bottom)], "#8883", width=1),
            _text(across(tick), bottom + 15, f"{tick:.6g}"),
        ]
    return parts


def plot(
    title: str,
    x_label: str,
    y_label: str,
    series: Sequence[Series],
    *,
    x_range: Sequence[float] = (),
    y_range: Sequence[float] = (),
    width: int = 340,
) -> Markup:
    """Points that are not finite are left out. Those beyond a given range are drawn at its edge."""
    points = [[(x, y) for x, y in zip(each.x, each.y, strict=True) if math.isfinite(y)] for each in series]
    bottom = _TOP + _HIGH
    across = _Scale(x_range or [x for each in points for x, _ in each], _LEFT, width - 14)
    up = _Scale(y_range or [y for each in points for _, y in each], bottom, _TOP)
    parts = _x_axis(across, x_label, width, bottom)
    parts.append(Markup('<g transform="rotate(-90)">{}</g>').format(_text(-_TOP - _HIGH / 2, 11, _cut(y_label, 34))))
    for tick in up.ticks():
        parts += [
            _line([(_LEFT, up(tick)), (width - 14, up(tick))], "#8883", width=1),
            _text(_LEFT - 4, up(tick) + 4, f"{tick:.4g}", "end"),
        ]
    legend: dict[str, str] = {}
    for at, (each, found) in enumerate(zip(series, points, strict=True)):
        colour, drawn = each.colour or PALETTE[at % len(PALETTE)], [(across(x), up(y)) for x, y in found]
        if each.listed and found:
            legend[each.name] = colour
        if each.line:
            parts.append(_line(drawn, colour, each.name))
        if each.dots or len(drawn) == 1:
            dot = Markup('<circle cx="{}" cy="{}" r="2.6" fill="{}"><title>{}</title></circle>')
            parts += [dot.format(x, y, colour, each.name) for x, y in drawn]
    return _figure(title, parts, width, bottom + 38, legend)


def bars(title: str, shares: dict[str, float], width: int = 340) -> Markup:
    """A chart with a bar for each name, whose length is its share from 0 to 1."""
    parts = []
    for at, (name, share) in enumerate(shares.items()):
        length, y = share * (width - 170), _TOP + 22 * at
        parts += [_text(116, y + 12, _cut(name, 19), "end"), _box(122, y, length, 16, PALETTE[0], name)]
        parts.append(_text(127 + length, y + 12, f"{share:.0%}", "start"))
    return _figure(title, parts, width, _TOP + 22 * len(shares), {})


def timeline(title: str, spans: Sequence[tuple[int, float, float, str, str]], width: int = 1040) -> Markup:
    """A span is a lane, a start and an end in seconds, a state and a name."""
    lanes = 1 + max((span[0] for span in spans), default=0)
    last = max((span[2] for span in spans), default=1)
    unit, label = next(
        (unit, label)
        for unit, label in ((3600, "hours"), (60, "minutes"), (1, "seconds"))
        if last > 3 * unit or unit == 1
    )
    high, across = max(1, min(22, 400 // lanes)), _Scale([0, last / unit], _LEFT, width - 14)
    parts = _x_axis(across, label, width, _TOP + lanes * high)
    parts += [
        _text(_LEFT - 6, _TOP + (lane + 0.7) * high, f"slot {lane}", "end") for lane in range(0, lanes, -(-14 // high))
    ]
    for lane, start, end, state, name in spans:
        left, right = across(start / unit), across(end / unit)
        parts.append(
            _box(left, _TOP + lane * high, right - left - 1, high * 0.85, STATE_COLOURS[state], f"{name}, {state}")
        )
    return _figure(title, parts, width, _TOP + lanes * high + 38, {span[3]: STATE_COLOURS[span[3]] for span in spans})


def parallel(title: str, axes: dict[str, dict[float, str]], lines: Sequence[Series], width: int = 1040) -> Markup:
    """`axes` give each one's labels by position, and a line's `y` its positions, from 0 to 1 or NaN."""
    across, up = _Scale([0, max(1, len(axes) - 1)], 50, width - 100), _Scale([0, 1], 26 + _HIGH, 26)
    parts = [
        _line([(across(x), up(y)) for x, y in enumerate(each.y) if math.isfinite(y)], each.colour or GREY, each.name)
        for each in lines
    ]
    for at, (name, labels) in enumerate(axes.items()):
        parts += [
            _line([(across(at), up(0)), (across(at), up(1))], "currentColor", width=1),
            _text(across(at), 12, _cut(name, 20)),
        ]
        parts += [_text(across(at) + 4, up(place) + 4, _cut(label, 14), "start") for place, label in labels.items()]
    return _figure(title, parts, width, 36 + _HIGH, {})

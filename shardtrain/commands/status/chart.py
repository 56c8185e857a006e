"""Curves as inline SVG, which needs neither a script nor a plotting library."""

import math

from shardtrain.commands.status.metrics import Curve

# Okabe and Ito's colours, which colour-blind readers can tell apart. Further runs repeat them with dashes.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("none", "6 3", "2 3")
_WIDTH, _HEIGHT = 440, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 416, 10, 196
# A curve of so few points shows each of them, since one alone would draw no line.
_FEW_POINTS = 20


def swatch(run: int) -> str:
    return f'<svg class="swatch" viewBox="0 0 24 10"><path d="M0 5H24" stroke-width="3" {_stroke(run)}/></svg>'


def chart(curves: dict[int, Curve]) -> str:
    """Draw one metric. The keys are the runs' numbers, which decide their colours."""
    values = [value for curve in curves.values() for _, value in curve]
    steps = _ticks(0, max(4, *(curve[-1][0] for curve in curves.values())))
    levels = _ticks(min(values), max(values))

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / steps[-1]:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]):.1f}"

    parts = [f'<text x="{x(step)}" y="{_BOTTOM + 17}" text-anchor="middle">{step:,.0f}</text>' for step in steps]
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" stroke="#e3e3e3"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(level)}" dy="4" text-anchor="end">{level:.5g}</text>')
    for run, curve in curves.items():
        points = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        parts.append(f'<polyline points="{points}" fill="none" stroke-width="1.5" {_stroke(run)}/>')
        for step, value in curve if len(curve) <= _FEW_POINTS else ():
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{_COLOURS[run % len(_COLOURS)]}"/>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'


def _stroke(run: int) -> str:
    turn, colour = divmod(run, len(_COLOURS))
    return f'stroke="{_COLOURS[colour]}" stroke-dasharray="{_DASHES[turn % len(_DASHES)]}"'


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers that enclose the range."""
    # Means of a constant differ in their last bits, which must not fill the chart.
    if high - low <= max(1e-4 * abs(high), 1e-100):
        margin = 0.1 * abs(high) if abs(high) > 1e-100 else 1.0
        low, high = low - margin, high + margin
    least = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(least))
    gap = next((power * factor for factor in (1, 2, 5) if power * factor >= least), power * 10)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
